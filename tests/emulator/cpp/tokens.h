// Splits PTX into words, strings and single marks.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string>

#include "fault.h"

class Tokens {
 public:
  explicit Tokens(const char* ptx) : at_(ptx) { next(); }

  // Empty at the end.
  const std::string& peek() const { return token_; }
  int line() const { return line_; }

  std::string next() {
    std::string taken = std::move(token_);
    skip_blanks();
    const char* start = at_;
    if (*at_ == '"') {
      at_ = strchr(at_ + 1, '"') + 1;
    } else if (is_in_word(*at_)) {
      while (is_in_word(*at_) || (at_[0] == ':' && at_[1] == ':')) at_ += *at_ == ':' ? 2 : 1;
    } else if (*at_) {
      ++at_;
    }
    token_.assign(start, at_);
    return taken;
  }

  bool take(const char* token) {
    if (token_.empty() && *token) fault("the PTX ends too soon");
    return token_ == token && (next(), true);
  }

  void expect(const char* token) {
    if (!take(token)) fault("PTX line %d: expected '%s', found '%s'", line_, token, token_.c_str());
  }

  void skip_past(const char* token) {
    while (!take(token)) next();
  }

  bool is_at_number() const { return isdigit(token_[0]) || token_ == "-"; }

  // The bits of an integer, or of a float in hexadecimal.
  uint64_t number() {
    if (take("-")) return -number();
    if (!is_at_number()) fault("PTX line %d: expected a number, found '%s'", line_, token_.c_str());
    const std::string word = next();
    if (word.size() > 2 && strchr("fFdD", word[1])) return strtoull(word.c_str() + 2, nullptr, 16);
    if (word.size() > 2 && word[1] == 'b') return strtoull(word.c_str() + 2, nullptr, 2);
    return strtoull(word.c_str(), nullptr, 0);
  }

 private:
  static bool is_in_word(char c) { return isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$'; }

  void skip_blanks() {
    for (;;) {
      if (isspace(*at_)) {
        line_ += *at_++ == '\n';
      } else if (at_[0] == '/' && at_[1] == '/') {
        while (*at_ && *at_ != '\n') ++at_;
      } else if (at_[0] == '/' && at_[1] == '*') {
        for (const char* end = strstr(at_, "*/") + 2; at_ < end; ++at_) line_ += *at_ == '\n';
      } else {
        return;
      }
    }
  }

  const char* at_;
  std::string token_;
  int line_ = 1;
};
