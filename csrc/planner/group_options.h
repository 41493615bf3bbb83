// Reading and checking one parameter group's hyperparameters.
#pragma once

#include "planner/call.h"
#include "planner/schemas.h"

namespace fo {

// For any spelling of a dtype that state may have; otherwise null.
const NamedEncoding* encoding_named(py::handle value);

// What a group asks of its parameters' state.
struct GroupPrecision {
  Precision precision;
  const Form* form;
  i64 least_factored;  // as in Schema, but beyond any length if the group factors nothing
  std::shared_ptr<const MatrixOptions> matrices;  // null unless the form iterates

  // These two are for a whole parameter of that shape. The second is whether its program takes
  // matrices as tensors that would share a block of coded state.
  Axes axes_of(const std::int64_t* shape, int ndim) const;
  bool cuts_blocks(const std::int64_t* shape, int ndim) const;

  // How many dimensions the rule sees in a whole parameter of that shape.
  int dimensions_seen(const std::int64_t* shape, int ndim) const {
    if (!least_factored || ndim < 2) return ndim;
    return *std::max_element(shape, shape + ndim) < least_factored ? 1 : ndim;
  }
};

class GroupOptions {
 public:
  // Reading a CUDA tensor waits for the GPU. kShapes leaves out the hyperparameters, so that a rank
  // with a bad one can still work out which collectives the other ranks will wait in.
  enum Checks { kShapes, kWithoutWaiting, kAll };

  // Throws ValueError or TypeError for a bad value.
  GroupOptions(const Schema& schema, py::handle group, py::handle defaults, std::size_t index,
               Checks checks);

  // Gives one key another value without reading the whole group again. Returns false, and spoils
  // this object, unless the key is no option at all or is a scheduled one with a valid float.
  bool try_change(py::handle key, py::handle value);

  const Form& form() const { return *form_; }
  // Null unless the form's program has an iteration.
  const std::shared_ptr<const MatrixOptions>& matrix_options() const { return matrix_options_; }
  GroupPrecision precision() const { return {precision_, form_, least_factored_, matrix_options_}; }
  // The values in a form that `device` can read. `call` keeps any tensors among them alive.
  Options for_device(Device device, Call& call) const;

 private:
  void set(const OptionSchema& option, double value);
  py::object find(py::handle key) const;
  py::object find_for_iteration(py::handle key) const;
  py::object value_of(const OptionSchema& option) const;
  void read_amount(const OptionSchema& option, bool may_wait);
  void read_choice(const OptionSchema& option);
  void read_precision();
  bool is_on(py::handle key, bool if_absent) const;
  std::optional<bool> chosen(py::handle key) const;
  std::string where() const;

  py::handle group_, defaults_;
  std::size_t index_;
  const Schema* schema_;
  const Form* form_;
  Options options_{};
  std::shared_ptr<const MatrixOptions> matrix_options_;
  Precision precision_;
  i64 least_factored_ = 0;
  std::vector<std::pair<int, py::object>> unread_;
};

}  // namespace fo
