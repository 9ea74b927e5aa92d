#include "backend/executor/guards.h"

#include <algorithm>
#include <optional>

#include "core/base/error.h"

namespace hotrow::executor {
namespace {

using Operator = Expression::Operator;
// Nothing stands for an overflow or a division by zero, which make a guard fail.
using Value = std::optional<int64_t>;

// Division rounds as in Python, for the positive divisors that sizes have.
Value apply(Operator op, int64_t a, int64_t b) {
  int64_t result;
  switch (op) {
    case Operator::kAdd:
      return __builtin_add_overflow(a, b, &result) ? Value() : result;
    case Operator::kMultiply:
      return __builtin_mul_overflow(a, b, &result) ? Value() : result;
    case Operator::kFloorDivide:
      return b <= 0 ? Value() : a / b - (a % b < 0);
    case Operator::kModulo:
      return b <= 0 ? Value() : a % b + (a % b < 0 ? b : 0);
    case Operator::kMin:
      return std::min(a, b);
    case Operator::kMax:
      return std::max(a, b);
    case Operator::kEqual:
      return a == b;
    case Operator::kLess:
      return a < b;
    default:
      return {};
  }
}

Value evaluate(const Expression& expression, const Tensors& inputs) {
  const auto& arguments = expression.arguments;
  if (expression.op == Operator::kConstant) return expression.constant;
  if (expression.op == Operator::kSize) {
    return inputs.at(arguments.at(0).constant).shape.at(arguments.at(1).constant);
  }
  Value result = evaluate(arguments.at(0), inputs);
  if (result && expression.op == Operator::kNot) return !*result;
  for (size_t i = 1; result && i < arguments.size(); ++i) {
    const Value next = evaluate(arguments[i], inputs);
    result = next ? apply(expression.op, *result, *next) : Value();
  }
  return result;
}

}  // namespace

Operator Expression::operator_named(const std::string& name) {
  constexpr std::pair<const char*, Operator> kNames[] = {
      {"size", Operator::kSize},      {"+", Operator::kAdd},    {"*", Operator::kMultiply},
      {"//", Operator::kFloorDivide}, {"%", Operator::kModulo}, {"min", Operator::kMin},
      {"max", Operator::kMax},        {"==", Operator::kEqual}, {"<", Operator::kLess},
      {"not", Operator::kNot},
  };
  for (const auto& [known, op] : kNames) {
    if (name == known) return op;
  }
  fail("a guard has the unknown operator ", name);
}

bool all_hold(const std::vector<Expression>& guards, const Tensors& inputs) {
  return std::all_of(guards.begin(), guards.end(), [&](const Expression& guard) {
    return evaluate(guard, inputs).value_or(0) != 0;
  });
}

}  // namespace hotrow::executor
