// Checkmate's integer program (Jain et al., 2020), for ops with several outputs, workspace and
// reused inputs. Its columns, for stage t, op k and tensor x:
//
//   run[t,k]      k runs in t                              binary; a repeat costs what k does
//   held[t,x]     x is there when t begins                 binary
//   freed[t,x,k]  x is freed once k has had its turn       for x's producer and readers
//   memory[t,k]   bytes in use during k's turn             at most the room in the budget
//
// What enters a stage leaves it:  held[t,x] + run[t,producer] = held[t+1,x] + sum of freed[t,x,*]
// A reader finds its input:       run[t,k] <= held[t+1,x] + sum of freed[t,x,j] for j >= k
#pragma once

#include <span>
#include <string>
#include <vector>

#include "milp/program.hpp"
#include "milp/scale.hpp"
#include "milp/stages.hpp"

namespace remate {

class Formulation {
 public:
  // Throws InputError if the program would be too large. The problem must outlive it.
  Formulation(const Problem& problem, Bytes budget);

  const IntegerProgram& program() const { return program_; }
  const Stages& stages() const { return stages_; }
  std::vector<std::string> column_names() const;

  // A value for every column, from a schedule that Stages made.
  std::vector<double> columns_of(const Steps& staged) const;
  Steps schedule_of(std::span<const double> columns) const;

  double held(std::span<const double> columns, OpId stage, TensorId tensor) const;

 private:
  struct Freed {
    TensorId tensor = 0;
    int column = no_column;
    Bytes reused = 0;
  };

  // One op's turn in one stage.
  struct Turn {
    int run = no_column;
    int memory = no_column;
    int memory_row = 0;
    std::vector<Freed> freed;
  };

  void add_columns();
  void add_lifetime(OpId stage, TensorId tensor);
  void add_memory(OpId stage, Bytes room);

  const Problem& problem_;
  Stages stages_;
  ByteScale scale_;
  IntegerProgram program_;
  std::vector<std::vector<Turn>> turns_;  // for each stage, those of ops 0 to the stage's own
  std::vector<std::vector<int>> held_;    // for each stage and the end
};

}  // namespace remate
