// Reads a PTX module. It knows the syntax, and nothing of what an instruction does.
#pragma once

#include "numbers.h"
#include "program.h"
#include "tokens.h"

inline int round_up(int value, int step) { return (value + step - 1) / step * step; }

class Parser {
 public:
  Parser(const char* ptx, Module& module) : in_(ptx), module_(module) {}

  void read_module() {
    while (!in_.peek().empty()) {
      const std::string word = in_.next();
      if (word == ".entry") {
        read_kernel();
      } else if (word == ".shared" || word == ".global" || word == ".const") {
        declare(word, module_variables_);
      } else if (word == ".file") {
        const int index = in_.number();
        const std::string quoted = in_.next();
        module_.files[index] = quoted.substr(1, quoted.size() - 2);
      } else if (word == "{") {  // debugging data, or a function: calls are unknown instructions
        for (int depth = 1; depth > 0;) in_.take("{") ? ++depth : in_.take("}") ? --depth : (in_.next(), 0);
      }
    }
  }

 private:
  struct Variable {
    std::string space;
    int alignment = 1, bytes = 0;
    uint64_t address = 0;
  };
  using Variables = std::map<std::string, Variable>;

  struct Scope {
    int parent;
    std::map<std::string, int> registers, families;  // a family is a declaration such as %r<10>
    std::map<std::string, int> labels;
    std::map<std::string, std::vector<std::string>> tables;
  };

  Variable& declare(const std::string& space, Variables& variables) {
    Variable variable = {space};
    int element = 1;
    for (bool is_pointer = false; in_.peek()[0] == '.';) {
      const std::string word = in_.next();
      is_pointer |= word == ".ptr";
      if (const int bytes = type_named(word.substr(1)).bytes()) element = bytes;
      if (word != ".align") continue;
      const int alignment = in_.number();
      if (!is_pointer) variable.alignment = alignment;
    }
    const std::string name = in_.next();
    variable.alignment = round_up(variable.alignment, element);
    variable.bytes = element;
    for (; in_.take("["); in_.expect("]")) variable.bytes *= in_.is_at_number() ? in_.number() : 0;
    if (space == ".global" || space == ".const") allocate(variable, element);
    return variables[name] = variable;
  }

  void allocate(Variable& variable, int element) {
    char* data = static_cast<char*>(aligned_alloc(256, round_up(variable.bytes + 1, 256)));
    memset(data, 0, variable.bytes);
    variable.address = uint64_t(data);
    module_.variables.push_back({variable.address, uint64_t(variable.bytes)});
    while (!in_.take(";")) {
      if (in_.is_at_number()) {
        const uint64_t value = in_.number();
        memcpy(data, &value, element);
        data += element;
      } else if (!strchr("={},", in_.next()[0])) {
        fault("PTX line %d: the emulator takes only numbers as a variable's value", in_.line());
      }
    }
  }

  static int place(int& used, const Variable& variable) {
    const int offset = round_up(used, variable.alignment);
    used = offset + variable.bytes;
    return offset;
  }

  void read_kernel() {
    const std::string name = in_.next();
    kernel_ = &(module_.kernels[name] = Kernel{&module_, name});
    variables_ = module_variables_;
    constants_.clear(), scope_of_.clear();
    scopes_ = {Scope{-1}};
    scope_ = 0, source_ = -1;
    while (!in_.take("{")) {
      const std::string word = in_.next();
      if (word == ".param") {
        Variable& variable = declare(word, variables_);
        variable.address = place(kernel_->parameter_bytes, variable);
        kernel_->parameters.push_back({int(variable.address), variable.bytes});
      } else if (word == ".maxntid" || word == ".reqntid") {
        for (kernel_->most_threads = in_.number(); in_.take(",");) kernel_->most_threads *= in_.number();
      } else if (word == ".minnctapersm") {
        kernel_->least_blocks = in_.number();
      } else if (word == ".reqnctapercluster") {
        for (int i = 0; i < 3; ++i) kernel_->cluster[i] = i == 0 || in_.take(",") ? in_.number() : 1;
      }
    }
    while (scope_ >= 0) read_statement();
    kernel_->code.push_back({"ret"});
    for (size_t i = 0; i < scope_of_.size(); ++i)
      for (const Operand& operand : kernel_->code[i].operands)
        if (!operand.label.empty()) resolve(operand.label, scope_of_[i], kernel_->code[i].targets);
  }

  void resolve(const std::string& label, int from, std::vector<int>& targets) {
    for (int i = from; i >= 0; i = scopes_[i].parent) {
      if (scopes_[i].tables.count(label)) {
        for (const std::string& each : scopes_[i].tables[label]) resolve(each, from, targets);
        return;
      }
      if (scopes_[i].labels.count(label)) return targets.push_back(scopes_[i].labels[label]);
    }
  }

  void read_statement() {
    Instruction in;
    in.line = in_.line();
    if (in_.take("@")) {
      in.is_guard_negated = in_.take("!");
      in.guard = register_named(in_.next());
    }
    const std::string word = in_.next();
    if (word == "{") {
      scopes_.push_back({scope_});
      scope_ = scopes_.size() - 1;
    } else if (word == "}") {
      scope_ = scopes_[scope_].parent;
    } else if (word == ".loc") {
      read_location();
    } else if (word.rfind(".reg", 0) == 0) {
      read_registers();
    } else if (word == ".shared" || word == ".local" || word == ".param") {
      Variable& variable = declare(word, variables_);
      if (word != ".shared") variable.address = place(kernel_->local_bytes, variable);
    } else if (word[0] == '.') {
      in_.skip_past(";");
    } else if (in_.take(":")) {
      scopes_[scope_].labels[word] = kernel_->code.size();
      if (in_.take(".branchtargets")) do
          scopes_[scope_].tables[word].push_back(in_.next());
        while (in_.take(","));
    } else if (word != ";") {
      in.opcode = word;
      in.source = source_;
      if (word.rfind("call", 0) == 0) {
        in_.skip_past(";");
      } else {
        for (; !in_.take(";"); in_.take(",")) read_operand(in.operands.emplace_back(), word);
      }
      kernel_->code.push_back(std::move(in));
      scope_of_.push_back(scope_);
    }
  }

  void read_registers() {
    const bool is_predicate = in_.peek() == ".pred";
    while (in_.peek()[0] == '.') in_.next();
    do {
      const std::string name = in_.next();
      is_predicate_[family_of(name)] = is_predicate;
      if (in_.take("<")) {
        scopes_[scope_].families[name] = in_.number();
        in_.expect(">");
      } else {
        scopes_[scope_].registers[name] = kernel_->registers++;
      }
    } while (in_.take(","));
  }

  void read_location() {
    const auto position = [&] {
      const uint64_t file = in_.number(), line = in_.number();
      return file << 48 | line << 16 | in_.number();
    };
    const uint64_t here = position();
    int caller = -1;
    if (in_.take(",")) {
      in_.skip_past("inlined_at");
      if (const auto found = latest_source_.find(position()); found != latest_source_.end())
        caller = found->second;
    }
    source_ = latest_source_[here] = module_.sources.size();
    module_.sources.push_back({int(here >> 48), int(here >> 16), caller});
  }

  void read_operand(Operand& operand, const std::string& opcode) {
    const bool is_address = in_.take("[");
    if (is_address || in_.take("{")) {
      (is_address ? operand.is_address : operand.is_vector) = true;
      for (; !in_.take(is_address ? "]" : "}"); in_.take(",")) read_operand(operand, opcode);
    } else if (in_.is_at_number()) {
      const bool is_negative = in_.take("-"), is_decimal = in_.peek().find('.') != std::string::npos;
      const Kind kind = opcode.find("f64") == std::string::npos ? kF32 : kF64;
      const uint64_t bits = is_decimal ? from_double(kind, atof(in_.next().c_str()) * (is_negative ? -1 : 1))
                                       : in_.number() * (is_negative ? -1 : 1);
      if (!constants_.count(bits)) constants_[bits] = preset(Preset::kConstant, bits);
      operand.registers.push_back(constants_[bits]);
    } else {
      operand.is_negated = in_.take("!");
      const std::string name = in_.next();
      const int reg = register_named(name);
      reg < 0 ? void(operand.label = name) : operand.registers.push_back(reg);
      operand.is_predicate = is_predicate_[family_of(name)];
      while (in_.take("+")) operand.offset += in_.number();
      if (in_.take("|")) operand.registers.push_back(register_named(in_.next()));
    }
  }

  int preset(Preset::What what, uint64_t value, const std::string& name = "") {
    kernel_->presets.push_back({what, kernel_->registers, value, name});
    return kernel_->registers++;
  }

  static std::string family_of(const std::string& name) {
    return name.substr(0, name.find_last_not_of("0123456789") + 1);
  }

  // Negative for a label.
  int register_named(const std::string& name) {
    if (name == "_") return 0;
    const std::string family = family_of(name);
    for (int i = scope_; i >= 0; i = scopes_[i].parent) {
      Scope& scope = scopes_[i];
      if (const auto found = scope.registers.find(name); found != scope.registers.end()) return found->second;
      if (scope.families.count(family)) return scope.registers[name] = kernel_->registers++;
    }
    if (variables_.count(name)) return scopes_[0].registers[name] = address_of(variables_[name]);
    if (name[0] != '%' && name != "WARP_SZ") return -1;
    return scopes_[0].registers[name] = preset(Preset::kSpecial, 0, name);
  }

  int address_of(const Variable& variable) {
    if (variable.space != ".shared") return preset(Preset::kConstant, variable.address);
    if (variable.bytes > 0)
      return preset(Preset::kSharedAddress, place(kernel_->static_shared_bytes, variable));
    kernel_->dynamic_alignment = round_up(kernel_->dynamic_alignment, variable.alignment);
    return preset(Preset::kDynamicSharedAddress, 0);
  }

  Tokens in_;
  Module& module_;
  Variables module_variables_, variables_;
  Kernel* kernel_ = nullptr;
  std::vector<Scope> scopes_;
  std::vector<int> scope_of_;  // each instruction's
  std::map<uint64_t, int> constants_, latest_source_;
  std::map<std::string, int> is_predicate_;
  int scope_ = 0, source_ = -1;
};
