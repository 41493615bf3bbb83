#include "bindings/step.h"

#include "bindings/libraries.h"
#include "bindings/peek.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "engine/phases.h"

namespace fo {

Step::Step(const Schema& schema, const py::list& groups, const py::dict& defaults, py::handle state,
           bool master_by_default, const Homes* homes, py::handle resolve, int threads)
    : Call(threads), homes_(homes) {
  Walk walk(schema, groups, defaults, state, master_by_default);
  for (const auto* batch = &walk.next(); !batch->empty(); batch = &walk.next()) {
    for (const Parameter& next : *batch) {
      if (next.grad.is_none()) continue;
      Group& group = *next.group;
      if (!try_add(group, next.param, next.grad, next.state, group.precision, std::nullopt)) {
        add_resolved(next, resolve);
      }
      params_.append(next.param);
    }
  }
  if (schema.compile) compile(schema);
}

void Step::compile(const Schema& schema) {
  for (Worklist& work : parts_) {
    work.slot_bytes = schema.slot_bytes;
    for (auto& [rule, batch] : work.entries) {
      const py::object code =
          schema.compile(work.device.gpu, variant_of(batch.formats, StepVariants{}));
      hold(code);
      batch.compiled = code.cast<const Compiled*>();
    }
  }
}

void Step::add_resolved(const Parameter& parameter, py::handle resolve) {
  Group& group = *parameter.group;
  const Form& form = group.options.form();
  const auto [param, grad, entry, is_complex, route] =
      resolve(parameter.group_index, parameter.index, form.names)
          .cast<std::tuple<py::object, py::object, py::dict, bool, Route>>();
  const Precision precision = is_complex ? Precision{} : group.precision;
  StateTensors state;
  state.read(entry, form.buffers, precision);
  if (!try_add(group, param, grad, state, precision, route)) {
    throw py::type_error("the kernels cannot take parameter " + std::to_string(parameter.index) +
                         " of group " + std::to_string(parameter.group_index));
  }
}

bool Step::try_add(Group& group, py::handle param, py::handle grad, const StateTensors& state,
                   Precision precision, std::optional<Route> route) {
  if (!state.step || is_negated(param) || is_negated(grad)) return false;
  View weights, gradient;
  if (!try_view_floats(param, weights) || !is_dense(weights)) return false;
  if (!try_view_floats(grad, gradient) || !is_laid_out_like(gradient, weights)) return false;
  if (gradient.dtype == DType::kFloat64 && weights.dtype != DType::kFloat64) return false;
  if (precision.stochastic && weights.dtype == DType::kFloat16) return false;
  const int rule = group.options.form().rule;
  std::optional<Matrix> matrix;
  if (rule == kRuleIndex<Muon>) {
    if (weights.ndim != 2) return false;
    matrix = {weights.shape[0], weights.shape[1], !is_row_major(weights)};
  }

  std::optional<Homes::Home> home = Homes::Home{weights.device, route.value_or(Route::kResident)};
  if (homes_ && !route && !(home = homes_->find(param, weights.device))) return false;
  View model = weights;
  model.device = home_of_state(weights.device, home->route);

  const Formats formats = formats_for(weights, gradient.dtype, precision, state.buffer_count);
  Operands operands{{gradient.data, weights.data}, weights.size, 0, 0, nullptr, nullptr};
  if (!state.try_bind(model, formats, operands)) return false;
  if (home->address && home->address != reinterpret_cast<u64>(operands.arrays[kFirstState])) {
    return false;
  }

  if (!group.work || group.work->device != weights.device || group.work->route != home->route) {
    group.work = &work_on(weights.device, home->route);
    group.options_index = group.work->add_options(group.options.for_device(model.device, *this));
  }
  operands.options = group.options_index;
  group.work->add(rule, formats, operands, static_cast<u32>(params_.size()));
  if (matrix) group.work->matrices.resize(group.work->origins.size(), *matrix);
  hold(param);
  hold(grad);
  state.for_each([&](py::handle tensor) { hold(tensor); });
  return true;
}

std::vector<Route> Step::routes() const {
  std::vector<Route> routes;
  for (const Worklist& work : parts_) routes.push_back(work.route);
  return routes;
}

bool Step::calls_back() const {
  return std::any_of(parts_.begin(), parts_.end(), [](const Worklist& work) {
    return work.device.is_cpu() && !work.matrices.empty();
  });
}

void Step::apply(py::handle norm, py::handle loss_scale, py::handle overflow, double max_norm,
                 bool skip_nonfinite, py::handle norm_out, py::handle skipped_out,
                 const py::list& ratios, py::handle make_ring) {
  std::vector<std::optional<Updater>> updaters(parts_.size());
  pipelines_.resize(parts_.size());
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    Worklist& work = parts_[part];
    const Device device = home_of_state(work.device, work.route);
    Guard guard{number(norm, device),
                number(loss_scale, device),
                number(overflow, device),
                max_norm,
                skip_nonfinite,
                nullptr,
                nullptr};
    if (part == 0) {
      guard.skipped_out = static_cast<bool*>(result_memory(skipped_out, device, sizeof(bool)));
      if (!norm_out.is_none()) {
        guard.norm_out = static_cast<float*>(result_memory(norm_out, device, sizeof(float)));
      }
    }
    if (work.route != Route::kResident) {
      pipelines_[part].emplace(work, guard, ring_for(work, make_ring), cpu::make_backend(threads_));
      const int gpu = work.device.gpu;
      pipelines_[part]->connect(cuda::make_link(gpu, current_stream(gpu), work.route));
      continue;
    }
    void* ratios_out = nullptr;
    if (!ratios.empty()) {
      ratios_out = result_memory(ratios[part], device, work.origins.size() * sizeof(float));
    }
    updaters[part].emplace(work, guard, static_cast<float*>(ratios_out),
                           work.matrices.empty() ? nullptr : multiplier_for(device));
  }
  hold(skipped_out);
  hold(norm_out);
  has_started_ = true;
  run_parts([&](std::size_t part) {
    if (updaters[part]) updaters[part]->run();
  });
}

Ring Step::ring_for(const Worklist& work, py::handle make_ring) {
  const py::object ring = make_ring(work.device.gpu, work.route, Pipeline::cargo_bytes(work));
  hold(ring);
  const Device side = work.route == Route::kOnGpu ? work.device : Device{};
  const i64 bytes = ring.attr("nbytes").cast<i64>();
  return {static_cast<u8*>(result_memory(ring, side, bytes)), bytes};
}

void Step::offload() {
  // The GPU's route only queues its work, which then goes on beside the CPU's.
  for (const Route route : {Route::kOnGpu, Route::kOnCpu}) {
    for (std::size_t part = 0; part < pipelines_.size(); ++part) {
      if (parts_[part].route == route) pipelines_[part]->run();
    }
  }
}

void Step::wait() {
  for (std::optional<Pipeline>& pipeline : pipelines_) {
    if (pipeline) pipeline->wait();
  }
}

}  // namespace fo
