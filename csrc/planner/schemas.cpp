#include "planner/schemas.h"

#include <cmath>

#include "engine/programs.h"

namespace fo {
namespace {

template <class Rule, class... Key>
Form form_with(std::vector<std::shared_ptr<const Program>> programs, Key... keys) {
  static_assert(sizeof...(Key) == Rule::kStates);
  const std::vector<Buffer> buffers{Buffer(keys)...};
  py::list names, signed_names;
  for (int k = 0; k < Rule::kStates; ++k) {
    names.append(buffers[k].plain);
    if (Rule::is_signed(k)) signed_names.append(buffers[k].plain);
  }
  return {programs, py::tuple(names).release(), py::tuple(signed_names).release(), buffers};
}

template <class Stages>
std::shared_ptr<const Program> built_in() {
  return std::make_shared<Program>(program_of(Stages{}));
}

template <class Rule, class Stages = ElementWise<Rule>, class... Key>
Form form(Key... keys) {
  return form_with<Rule>({built_in<Stages>()}, keys...);
}

OptionSchema amount(int index, const char* key, const char* label) {
  return {index, intern(key), Range::kNonNegative, label};
}

OptionSchema scheduled(int index, const char* key, const char* label) {
  return {index, intern(key), Range::kScheduled, label};
}

OptionSchema flag(int index, const char* key, bool if_absent) {
  return {index, intern(key), Range::kFlag, "", -1, 0, if_absent};
}

OptionSchema beta(int index, int item) {
  return {index, intern("betas"), Range::kBelowOne,
          "beta parameter at index " + std::to_string(item), item};
}

bool has(py::handle group, py::handle key, bool value) {
  const py::object given = find_in(group, key);
  return given && !given.is_none() && static_cast<bool>(py::bool_(given)) == value;
}

std::vector<OptionSchema> common_options_and(std::vector<OptionSchema> options) {
  options.push_back(scheduled(kLr, "lr", "learning rate"));
  options.push_back(flag(kMaximize, "maximize", false));
  return options;
}

std::vector<OptionSchema> moments_options() {
  return common_options_and({
      beta(Moments::kBeta1, 0),
      beta(Moments::kBeta2, 1),
      amount(Moments::kEps, "eps", "epsilon value"),
      scheduled(Moments::kWeightDecay, "weight_decay", "weight_decay value"),
      flag(Moments::kDecoupled, "decoupled_weight_decay", true),
      flag(Moments::kBiasCorrection, "bias_correction", true),
  });
}

// How Keller Jordan's Muon marks a group that gets AdamW, and how timm's does.
std::pair<py::handle, py::handle> fallback_keys() {
  static const std::pair keys(intern("use_muon"), intern("use_fallback"));
  return keys;
}

Schema adam_schema() {
  return {moments_options(),
          {form<Adam<false>>("exp_avg", "exp_avg_sq"),
           form<Adam<true>>("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
           form<Adam<false>, CautiousAdamStages<false>>("exp_avg", "exp_avg_sq"),
           form<Adam<true>, CautiousAdamStages<true>>("exp_avg", "exp_avg_sq", "max_exp_avg_sq")},
          {{intern("amsgrad")}, {intern("cautious_weight_decay")}}};
}

Schema sgd_schema() {
  return {common_options_and({
              scheduled(SgdOptions::kMomentum, "momentum", "momentum value"),
              amount(SgdOptions::kDampening, "dampening", "dampening value"),
              scheduled(SgdOptions::kWeightDecay, "weight_decay", "weight_decay value"),
              flag(SgdOptions::kNesterov, "nesterov", false),
              flag(SgdOptions::kDecayAfterMomentum, "wd_after_momentum", false),
          }),
          {form<Sgd<false>>(), form<Sgd<true>>("momentum_buffer")},
          {{intern("momentum")}}};
}

Schema lamb_schema() {
  Schema schema{moments_options(), {form<Lamb, lamb::Stages>("exp_avg", "exp_avg_sq")}};
  schema.options.push_back(flag(Lamb::kGradAveraging, "grad_averaging", true));
  schema.options.push_back(flag(Lamb::kAlwaysAdapt, "use_nvlamb", false));
  return schema;
}

Schema deepspeed_lamb_schema() {
  Schema schema = lamb_schema();
  schema.fixed[Lamb::kIsDeepSpeeds] = Number::of(1);
  schema.options.push_back(flag(Lamb::kEpsInsideRoot, "eps_inside_sqrt", false));
  schema.options.push_back(amount(Lamb::kMinRatio, "min_coeff", "min_coeff value"));
  schema.options.push_back({Lamb::kMaxRatio, intern("max_coeff"), Range::kAny, "max_coeff value"});
  return schema;
}

Schema lion_schema() {
  return {common_options_and({
              beta(Lion::kBeta1, 0),
              beta(Lion::kBeta2, 1),
              scheduled(Lion::kWeightDecay, "weight_decay", "weight_decay value"),
          }),
          {form<Lion>("exp_avg")}};
}

Schema adagrad_schema() {
  return {common_options_and({
              amount(Adagrad::kLrDecay, "lr_decay", "lr_decay value"),
              scheduled(Adagrad::kWeightDecay, "weight_decay", "weight_decay value"),
              amount(Adagrad::kEps, "eps", "epsilon value"),
              amount(Adagrad::kInitialSum, "initial_accumulator_value",
                     "initial_accumulator_value value"),
          }),
          {form<Adagrad>("sum")}};
}

// The peers' Adagrads have fewer options, and their own names for the buffer.
Schema peers_adagrad_schema(const char* buffer) {
  return {common_options_and({
              scheduled(Adagrad::kWeightDecay, "weight_decay", "weight_decay value"),
              amount(Adagrad::kEps, "eps", "epsilon value"),
              flag(Adagrad::kDecoupled, "adagrad_w_mode", false),
          }),
          {form<Adagrad>(buffer)}};
}

Schema adafactor_schema() {
  const auto vector = built_in<adafactor::VectorStages>();
  OptionSchema eps1{Adafactor::kEps1, intern("eps"), Range::kNonNegative, "epsilon1", 0};
  eps1.if_none = -1;
  Schema schema{
      common_options_and({
          {Adafactor::kBeta2Decay, intern("beta2_decay"), Range::kNonPositive, "beta2_decay"},
          eps1,
          {Adafactor::kEps2, intern("eps"), Range::kNonNegative, "epsilon2", 1},
          {Adafactor::kThreshold, intern("d"), Range::kFromOne, "clipping threshold d"},
          scheduled(Adafactor::kWeightDecay, "weight_decay", "weight_decay value"),
          flag(Adafactor::kScalesParameter, "scale_parameter", true),
      }),
      {form_with<Adafactor>({vector, vector, built_in<adafactor::MatrixStages>()},
                            Buffer("row_var", Space::kRows), Buffer("col_var", Space::kColumns),
                            "variance")}};
  schema.forms[0].for_numbers = built_in<adafactor::NumberStages>();
  schema.avoids_masters = schema.depends_on_shapes = true;
  return schema;
}

void let_iterate(Schema& schema) {
  // A matrix's owner applies these two, so they stay 1 for a tensor that is sent to one whole.
  schema.fixed[Iteration::kGain] = schema.fixed[Iteration::kScale] = Number::of(1);
  schema.fallback = std::make_shared<Schema>(adam_schema());
}

Schema muon_schema() {
  const Buffer variance("variance_neuron", Space::kRows);
  OptionSchema beta2{Muon::kBeta2, intern("beta2"), Range::kBelowOne, "beta2 value"};
  beta2.if_none = 0;
  OptionSchema adjustment{Iteration::kAdjustment, intern("adjust_lr_fn"), Range::kChoice};
  adjustment.choices = {"original", "match_rms_adamw", "spectral_unclamped"};
  Schema schema{common_options_and({
                    scheduled(Muon::kMomentum, "momentum", "momentum value"),
                    scheduled(Muon::kWeightDecay, "weight_decay", "weight_decay value"),
                    flag(Muon::kNesterov, "nesterov", true),
                    flag(Muon::kIsCautious, "cautious_weight_decay", false),
                    amount(Iteration::kLeastNorm, "eps", "epsilon value"),
                    beta2,
                    adjustment,
                }),
                {form<Muon, muon::Stages>("momentum_buffer", variance),
                 form<Muon, muon::NormalizedStages>("momentum_buffer", variance)},
                {{beta2.key, true}}};
  let_iterate(schema);
  return schema;
}

}  // namespace

bool Schema::chooses_fallback(py::handle key) {
  return key.is(fallback_keys().first) || key.is(fallback_keys().second);
}

const Schema& Schema::for_group(py::handle group) const {
  const auto [use_muon, use_fallback] = fallback_keys();
  const bool opts_out = fallback && PyDict_Check(group.ptr()) &&
                        (has(group, use_muon, false) || has(group, use_fallback, true));
  return opts_out ? *fallback : *this;
}

bool Schema::is_switch(py::handle key) const {
  return std::any_of(switches.begin(), switches.end(),
                     [&](const Switch& each) { return key.is(each.key); });
}

std::vector<Exchange> Schema::exchanges() const {
  std::vector<Exchange> most;
  for (const auto& program : plain().programs) {
    if (program && !program->iterates && program->exchanges.size() > most.size()) {
      most = program->exchanges;
    }
  }
  if (plain().iterates()) most.push_back(Exchange::kMatrices);
  return most;
}

void Schema::take_ranges_of(const Schema& model) {
  for (OptionSchema& option : options) {
    for (const OptionSchema& other : model.options) {
      if (!option.key.is(other.key)) continue;
      option.range = other.range;
      if (option.item == other.item) option.label = other.label;
    }
  }
}

std::vector<std::pair<const char*, Schema>> built_in_schemas() {
  return {{"ADAM", adam_schema()},
          {"SGD", sgd_schema()},
          {"LAMB", lamb_schema()},
          {"DEEPSPEED_LAMB", deepspeed_lamb_schema()},
          {"LION", lion_schema()},
          {"ADAGRAD", adagrad_schema()},
          {"MUON", muon_schema()},
          {"ADAFACTOR", adafactor_schema()},
          {"APEX_ADAGRAD", peers_adagrad_schema("sum")},
          {"DEEPSPEED_ADAGRAD", peers_adagrad_schema("exp_avg_sq")}};
}

Schema traced_schema(const std::vector<TracedOption>& options,
                     const std::vector<TracedBuffer>& buffers,
                     const std::vector<std::shared_ptr<Program>>& programs,
                     py::dict iteration_constants, py::dict iteration_keys) {
  if (buffers.size() > kMaxStates) throw py::value_error("too many buffers for a rule");
  Schema schema{{flag(kMaximize, "maximize", false)}, {Form{}}};
  Form& form = schema.forms[0];
  for (const auto& [key, item, items, may_be_none, place] : options) {
    const int index = place < 0 ? -1 : kFirstOwnOption + place;
    if (index >= kMaxOptions) throw py::value_error("too many options for a rule");
    const bool is_lr = key == "lr";
    if (key == "ema_decay") schema.takes_ema_decay = false;
    schema.options.push_back({index, intern(key.c_str()), is_lr ? Range::kScheduled : Range::kAny,
                              is_lr ? "learning rate" : key, item, items});
    if (may_be_none) schema.options.back().if_none = NAN;
  }
  py::list names, signed_names;
  for (const auto& [key, is_signed, space, fixed] : buffers) {
    names.append(intern(key.c_str()));
    if (is_signed) signed_names.append(intern(key.c_str()));
    form.buffers.emplace_back(key, space, fixed);
  }
  form.names = py::tuple(names).release();
  form.signed_names = py::tuple(signed_names).release();
  schema.fixed[kLr] = Number::of(1);  // the rule decides for itself whether the weights move
  form.programs.assign(programs.begin(), programs.end());
  schema.depends_on_shapes = programs.size() > 1 || programs[0]->stages.size() > 1;
  if (form.iterates()) {
    let_iterate(schema);
    schema.fixed[Iteration::kLeastNorm] = Number::of(1e-7);
    schema.fixed[Iteration::kAdjustment] = Number::of(Iteration::kNoGain);
    schema.iteration_constants = iteration_constants;
    schema.iteration_keys = iteration_keys;
  }
  return schema;
}

}  // namespace fo
