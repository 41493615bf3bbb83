#include "bindings/schemas.h"

#include "rules/catalog.h"

namespace fo {
namespace {

template <class Rule, class... Key>
Form form(Key... buffers) {
  static_assert(sizeof...(Key) == Rule::kStates);
  const py::tuple names = py::make_tuple(intern(buffers)...);
  py::list signed_names;
  for (int k = 0; k < Rule::kStates; ++k) {
    if (Rule::is_signed(k)) signed_names.append(names[k]);
  }
  return {kRuleIndex<Rule>,
          names.inc_ref(),
          py::tuple(signed_names).release(),
          {BufferKeys(buffers)...}};
}

OptionSchema amount(int index, const char* key, const char* label) {
  return {index, intern(key), Range::kNonNegative, label};
}

OptionSchema flag(int index, const char* key, bool if_absent) {
  return {index, intern(key), Range::kFlag, "", -1, if_absent};
}

std::vector<OptionSchema> common_options_and(std::vector<OptionSchema> options) {
  options.push_back(amount(kLr, "lr", "learning rate"));
  options.push_back(flag(kMaximize, "maximize", false));
  return options;
}

std::vector<OptionSchema> moments_options() {
  return common_options_and({
      {Moments::kBeta1, intern("betas"), Range::kBelowOne, "beta parameter at index 0", 0},
      {Moments::kBeta2, intern("betas"), Range::kBelowOne, "beta parameter at index 1", 1},
      amount(Moments::kEps, "eps", "epsilon value"),
      amount(Moments::kWeightDecay, "weight_decay", "weight_decay value"),
      flag(Moments::kDecoupled, "decoupled_weight_decay", true),
      flag(Moments::kBiasCorrection, "bias_correction", true),
  });
}

}  // namespace

Schema adam_schema() {
  return {moments_options(), form<Adam<false>>("exp_avg", "exp_avg_sq"), intern("amsgrad"),
          form<Adam<true>>("exp_avg", "exp_avg_sq", "max_exp_avg_sq")};
}

Schema sgd_schema() {
  return {common_options_and({
              amount(SgdOptions::kMomentum, "momentum", "momentum value"),
              amount(SgdOptions::kDampening, "dampening", "dampening value"),
              amount(SgdOptions::kWeightDecay, "weight_decay", "weight_decay value"),
              flag(SgdOptions::kNesterov, "nesterov", false),
              flag(SgdOptions::kDecayAfterMomentum, "wd_after_momentum", false),
          }),
          form<Sgd<false>>(), intern("momentum"), form<Sgd<true>>("momentum_buffer")};
}

Schema lamb_schema() {
  Schema schema{moments_options(), form<Lamb>("exp_avg", "exp_avg_sq")};
  schema.options.push_back(flag(Lamb::kGradAveraging, "grad_averaging", true));
  schema.options.push_back(flag(Lamb::kAlwaysAdapt, "use_nvlamb", false));
  return schema;
}

}  // namespace fo
