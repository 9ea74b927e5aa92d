// Guards are the conditions on the inputs' sizes under which compiled code is correct. The compiler
// assumes them, and the compiled code does not check them.
#pragma once

#include "backend/executor/session.h"

namespace hotrow::executor {

// An integer expression. A condition's value is 0 or 1.
struct Expression {
  enum class Operator {
    kConstant,
    kSize,  // The arguments are the position of an input and of an axis.
    kAdd,
    kMultiply,
    kFloorDivide,
    kModulo,
    kMin,
    kMax,
    kEqual,
    kLess,
    kNot,
  };

  static Operator operator_named(const std::string& name);

  Operator op;
  int64_t constant;
  std::vector<Expression> arguments;
};

bool all_hold(const std::vector<Expression>& guards, const Tensors& inputs);

}  // namespace hotrow::executor
