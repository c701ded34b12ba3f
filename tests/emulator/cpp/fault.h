// How the emulator stops. The scheduler adds the place and the thread to the message.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <string>

struct Fault {
  std::string message;
};

inline std::string text_of(const char* format, va_list values) {
  char text[1024];
  vsnprintf(text, sizeof(text), format, values);
  return text;
}

__attribute__((format(printf, 1, 2))) inline std::string text(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const std::string result = text_of(format, values);
  va_end(values);
  return result;
}

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const Fault failure = {text_of(format, values)};
  va_end(values);
  throw failure;
}
