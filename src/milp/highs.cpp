#include "milp/highs.hpp"

#include "remate/errors.hpp"

#ifdef REMATE_HIGHS_LIBRARY

#include <dlfcn.h>
#include <interfaces/highs_c_api.h>

#include <memory>
#include <type_traits>

#include "graph/file_io.hpp"
#include "graph/text.hpp"
#include "milp/child.hpp"

namespace remate {
namespace {

constexpr double relative_gap = 1e-7;

void* open_library() {
  // Local, so that another HiGHS in the process never binds to this one.
  if (void* library = dlopen(REMATE_HIGHS_LIBRARY, RTLD_NOW | RTLD_LOCAL)) return library;
  throw InputError("cannot load HiGHS, which the integer programs need: " + printable(dlerror()));
}

template <typename Function>
Function* find_function(void* library, const char* name) {
  if (void* address = dlsym(library, name)) return reinterpret_cast<Function*>(address);
  throw InputError(std::string("the HiGHS library is too old: it lacks ") + name);
}

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is a name that is being declared
#define REMATE_LOAD(member, name) \
  std::add_pointer_t<decltype(name)> member = find_function<decltype(name)>(library, #name)
// NOLINTEND(bugprone-macro-parentheses)

struct Api {
  void* library = open_library();
  REMATE_LOAD(create, Highs_create);
  REMATE_LOAD(destroy, Highs_destroy);
  REMATE_LOAD(set_bool, Highs_setBoolOptionValue);
  REMATE_LOAD(set_int, Highs_setIntOptionValue);
  REMATE_LOAD(set_double, Highs_setDoubleOptionValue);
  REMATE_LOAD(pass_mip, Highs_passMip);
  REMATE_LOAD(pass_column_name, Highs_passColName);
  REMATE_LOAD(set_solution, Highs_setSolution);
  REMATE_LOAD(set_callback, Highs_setCallback);
  REMATE_LOAD(start_callback, Highs_startCallback);
  REMATE_LOAD(run, Highs_run);
  REMATE_LOAD(status, Highs_getModelStatus);
  REMATE_LOAD(get_double, Highs_getDoubleInfoValue);
  REMATE_LOAD(get_solution, Highs_getSolution);
  REMATE_LOAD(write_model, Highs_writeModel);
};

#undef REMATE_LOAD

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(HighsInt status, const char* action) {
  if (status == kHighsStatusError) throw Error(std::string("HiGHS could not ") + action);
}

using Model = std::unique_ptr<void, void (*)(void*)>;

Model make_model(const IntegerProgram& program, bool relaxed) {
  Model model(api().create(), api().destroy);
  check(api().set_bool(model.get(), "output_flag", 0), "be silenced");
  const std::vector<HighsInt> starts(program.row_starts.begin(), program.row_starts.end());
  std::vector<HighsInt> columns;
  std::vector<double> factors;
  for (const Term term : program.terms) {
    columns.push_back(term.column);
    factors.push_back(term.factor);
  }
  const std::vector<HighsInt> integrality(program.is_integer.begin(), program.is_integer.end());
  check(api().pass_mip(model.get(), program.column_count(), program.row_count(),
                       static_cast<HighsInt>(columns.size()), kHighsMatrixFormatRowwise,
                       kHighsObjSenseMinimize, 0, program.costs.data(), program.lower.data(),
                       program.upper.data(), program.row_lower.data(), program.row_upper.data(),
                       starts.data(), columns.data(), factors.data(),
                       relaxed ? nullptr : integrality.data()),
        "take the program");
  return model;
}

// A message from the child is whether the search is over, the bound, and perhaps a solution.
struct Reporter {
  const Send& send;
  std::size_t column_count = 0;
  double bound = -unbounded;

  void report(bool optimal, const double* columns) const {
    std::vector<double> message{optimal ? 1.0 : 0.0, bound};
    if (columns != nullptr) message.insert(message.end(), columns, columns + column_count);
    send(message);
  }
};

void on_event(int event, const char* /*log*/, const HighsCallbackDataOut* data,
              HighsCallbackDataIn* /*reply*/, void* context) {
  Reporter& reporter = *static_cast<Reporter*>(context);
  if (event == kHighsCallbackMipImprovingSolution) {
    reporter.report(false, data->mip_solution);
  } else if (data->mip_dual_bound > reporter.bound) {
    reporter.bound = data->mip_dual_bound;
    reporter.report(false, nullptr);
  }
}

void solve_here(const IntegerProgram& program, const Attempt& attempt, const Send& send) {
  const Model model = make_model(program, attempt.relaxed);
  void* const highs = model.get();
  Reporter reporter{send, program.costs.size()};
  check(api().set_int(highs, "threads", 1), "keep to one thread");
  check(api().set_double(highs, "mip_rel_gap", relative_gap), "set its gap");
  check(api().set_callback(highs, on_event, &reporter), "take a callback");
  for (const HighsInt event : {kHighsCallbackMipImprovingSolution, kHighsCallbackMipInterrupt}) {
    check(api().start_callback(highs, event), "start a callback");
  }
  if (!attempt.start.empty()) {
    check(api().set_solution(highs, attempt.start.data(), nullptr, nullptr, nullptr), "warm up");
  }
  check(api().run(highs), "solve the program");

  const HighsInt status = api().status(highs);
  if (status == kHighsModelStatusOptimal) {
    std::vector<double> columns(program.costs.size());
    check(api().get_solution(highs, columns.data(), nullptr, nullptr, nullptr), "give a solution");
    const char* const figure = attempt.relaxed ? "objective_function_value" : "mip_dual_bound";
    check(api().get_double(highs, figure, &reporter.bound), "give its bound");
    reporter.report(true, columns.data());
  } else if (status == kHighsModelStatusInfeasible) {
    reporter.bound = unbounded;
    reporter.report(false, nullptr);
  }
}

}  // namespace

void require_highs() {
  api();
}

Outcome solve(const IntegerProgram& program, const Attempt& attempt) {
  require_highs();  // here, because a child must not load libraries
  Outcome outcome;
  const auto receive = [&](std::span<const double> message) {
    outcome = {.optimal = message[0] != 0, .bound = message[1]};
    if (message.size() > 2 && attempt.on_solution) attempt.on_solution(message.subspan(2));
  };
  run_in_child([&](const Send& send) { solve_here(program, attempt, send); }, receive,
               attempt.should_stop);
  return outcome;
}

void write_program(const IntegerProgram& program, std::span<const std::string> column_names,
                   const std::filesystem::path& path) {
  if (path.extension() != ".mps" && path.extension() != ".lp") {
    throw InputError(display_name(path) + ": the name must end in .mps or .lp");
  }
  const Model model = make_model(program, false);
  for (int column = 0; column < program.column_count(); ++column) {
    check(api().pass_column_name(model.get(), column, column_names[column].c_str()), "take a name");
  }
  write_text(path, "");  // this names the cause of a failure, and HiGHS does not
  check(api().write_model(model.get(), path.c_str()), "write the program");
}

}  // namespace remate

#else

namespace remate {

void require_highs() {
  throw InputError(
      "this Remate was built without HiGHS, which the integer programs need: install Remate with "
      "pip, or install HiGHS and build again");
}

Outcome solve(const IntegerProgram& /*program*/, const Attempt& /*attempt*/) {
  require_highs();
  return {};
}

void write_program(const IntegerProgram& /*program*/, std::span<const std::string> /*column_names*/,
                   const std::filesystem::path& /*path*/) {
  require_highs();
}

}  // namespace remate

#endif
