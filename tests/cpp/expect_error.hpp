// Checks an error's type and its message.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "remate/errors.hpp"

namespace remate {

// The action must throw an Expected whose message is one line that contains `words`.
template <typename Expected, typename Action>
void expect_error(const Action& action, std::string_view words) {
  try {
    action();
    ADD_FAILURE() << "no error; expected one that says: " << words;
  } catch (const Expected& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find(words), std::string::npos) << message << "\nlacks: " << words;
    EXPECT_EQ(message.find('\n'), std::string::npos) << message;
  }
}

}  // namespace remate
