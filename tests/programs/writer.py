"""Writes one block's source, and puts writes, copies and casts between the steps of whatever is written."""

import contextlib
import itertools

# The same values, in the same memory or in another.
COPIES_AND_VIEWS = [
    *["{t}.contiguous()"] * 8,
    "{t}.clone()",
    "{t}[:]",
    "{t}.detach()",
    "{t}.view_as({t})",
    "{t}.reshape({t}.shape)",
    "{t}.flatten(0, 1).view({t}.shape)",
    "{t}.to({t}.dtype)",
    "{t}.to({t}.dtype, copy=True)",
    "{t}.float().to({t}.dtype)",
    "{t}.double().type_as({t})",
    "{t}.mT.contiguous().mT",
    "{t} * 1",
    "F.dropout({t}, 0.5, self.training)",
    "F.dropout({t}, 0.0)",
]
NARROWINGS = [f"{{t}}.to(torch.{name}).to({{t}}.dtype)" for name in ("bfloat16", "float16", "float8_e5m2")]
WRITES = [
    "{t}.mul_(0.5)",
    "{t} *= 0.5",
    "{t}.add_(1)",
    "{t}.clamp_(-0.25, 0.25)",
    "{t}[..., :3] = 0",
    "{t}[..., 1::2] += 1",
    "{t}.transpose(0, -1)[:2].neg_()",
    "{t}.chunk(2, -1)[0].zero_()",
    "{t}.detach().mul_(2)",
    "{t}.data.mul_(2)",
    "{t}.contiguous().mul_(2)",
    "{t}.reshape(-1)[::2].zero_()",
    "{t}.to({t}.dtype).neg_()",
    "{t}.__imul__(2)",
    "{t}.copy_({t}.flip(-1))",
    "{t}.masked_fill_({t} > 0.5, 0)",
    "torch.relu_({t})",
    "torch.add({t}, 1, out={t})",
    "torch.tanh({t}.clone(), out={t})",
    "torch._foreach_mul_([{t}], 0.5)",
    "torch.ops.aten.mul_.Scalar({t}, 0.5)",
    "nn.init.constant_({t}[..., :2], 0.5)",
    "F.silu({t}, inplace=True)",
    "F.hardtanh({t}, -0.25, 0.25, True)",
    "F.threshold({t}, 0.1, -1.0, inplace=True)",
]
IN_PLACE_MODULES = ["Hardsigmoid", "Hardswish", "ReLU", "ReLU6", "SiLU", "ELU", "LeakyReLU", "Mish"]
READS = [
    "kept.append({t})",
    "kept.append({t})",
    "kept.append({t}[..., :2])",
    "kept.append({t} * 2)",
    "kept.append({t}.stride(-1))",
    "kept.append(type({t}) is torch.Tensor)",
    "self.last = {t}",
    "self.total += {t}.detach().sum()",
    "self.count += 1",
]
# Where a setting is kept, and the way to it. None stands for a global name.
HOLDERS = [
    *[("{!r}", "")] * 3,
    ("SimpleNamespace(entry={!r})", ".entry"),
    ("type('Config', (), dict(entry={!r}))()", ".__class__.entry"),
    ("dict(entries=[{!r}])", "['entries'][0]"),
    (None, ""),
]
HOOKS = [
    "register_forward_hook(lambda module, args, result: seen.append(result))",
    "register_forward_hook(lambda module, args, result: result + 1)",
    "register_forward_hook(lambda module, args, result: result.mul_(2))",
    "register_forward_pre_hook(lambda module, args: seen.append(args[0].clone()))",
    "register_forward_pre_hook(lambda module, args: args[0] * 2)",
]


class Writer:
    """`risk` is the chance of a disturbance after each step."""

    def __init__(self, chance, risk, has_one_batch_size):
        self.chance, self.risk, self.has_one_batch_size = chance, risk, has_one_batch_size
        self.classes, self.members, self.lines = [], [], []
        self.values = ["y", "x"]  # those of shape [B, T, 16]
        self.live = ["y", "x"]  # all that a disturbance may touch
        self.changes, self.hooks = [], []  # statements on `block`, for between two calls
        self.arguments = set()
        self.has_adapters = False  # whether the linear layers that are written next get some
        self._numbers, self._depth = itertools.count(), 0

    def one_of(self, *options):
        return self.chance.choice(options)

    def happens(self, probability):
        return self.chance.random() < probability

    def name(self, stem):
        return f"{stem}{next(self._numbers)}"

    def say(self, line):
        self.lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def under(self, heading):
        """The names that are made inside do not outlive it."""
        self.say(heading)
        live = len(self.live)
        self._depth += 1
        yield
        self._depth -= 1
        del self.live[live:]

    def member(self, stem, value, *changes):
        """Each change is a statement in which {m} is the member."""
        name = self.name(stem)
        self.members.append(f"self.{name} = {value}")
        self.changes += [each.replace("{m}", f"block.{name}") for each in changes]
        return f"self.{name}"

    def child(self, stem, value, *changes):
        name = self.member(stem, value, *changes)
        self.hooks.append(f"{name.replace('self', 'block')}.{self.one_of(*HOOKS)}")
        return name

    def own_child(self, formula, attributes, *changes):
        """A child of a new class, whose result is `formula` of x."""
        cls = self.name("Part")
        lines = [f"class {cls}(nn.Module):", "    def __init__(self):", "        super().__init__()"]
        lines += [f"        self.{name} = {value}" for name, value in attributes.items()]
        self.classes.append("\n".join([*lines, "", "    def forward(self, x):", f"        return {formula}"]))
        return self.child("part", f"{cls}()", *changes, f"{cls}.forward = lambda self, x: x.tanh()")

    def parameter(self, value):
        changes = ["{m}.data.mul_(-1.5)", f"{{m}} = nn.Parameter({value}.to(dtype))"]
        name = self.member("weight", value, self.one_of(*changes))
        self.live.append(f"{name}.data")
        return name

    def setting(self, value, other):
        """A constant, or something that the block reads and that later becomes `other`."""
        if self.happens(0.5):
            return repr(value)
        holder, part = self.one_of(*HOLDERS)
        if holder is None:
            self.classes.append(f"{(name := self.name('SETTING'))} = {value!r}")
            self.changes += [f"globals()[{name!r}] = {other!r}"] * 2
            return name
        return self.member("setting", holder.format(value), *[f"{{m}}{part} = {other!r}"] * 2) + part

    def condition(self):
        kind = self.one_of("index", "index", "flag", "config", "dict", "argument", "argument", "state")
        start = self.happens(0.4)
        if kind == "index":
            return self.one_of("self.index > 0", "self.index % 2 == 0")
        if kind == "flag":
            return self.member("flag", start, f"{{m}} = {not start}")
        if kind == "config":
            config = self.member("config", f"SimpleNamespace(kind={'ab'[start]!r})", "{m}.kind = 'b'")
            return f"{config}.kind == 'b'"
        if kind == "dict":
            return self.member("options", "{}", "{m}['level'] = 2") + ".get('level', 0) > 1"
        if kind == "argument":
            self.arguments.add(name := self.one_of("more", "gain"))
            return "more" if name == "more" else "gain > 1"
        modes = ["self.training", "torch.is_grad_enabled()", "torch.is_autocast_enabled('cpu')"]
        modes += ["torch.is_inference_mode_enabled()", "self.count > 0"]
        return self.one_of(*modes, "T > 3", "x.dtype == torch.float32", "x.is_contiguous()", "y.sum() > 0")

    def write_to(self, tensor):
        if self.happens(0.2):
            module = self.child("act", f"nn.{self.one_of(*IN_PLACE_MODULES)}(inplace=True)")
            return f"{module}({tensor})"
        return self.one_of(*WRITES).format(t=tensor)

    def disturb(self):
        tensor = self.one_of(*self.live[-5:], *self.values[-1:] * 2, self.one_of(*self.live))
        line = self.write_to(tensor) if self.happens(0.65) else self.one_of(*READS).format(t=tensor)
        with self.under(f"if {self.condition()}:") if self.happens(0.35) else contextlib.nullcontext():
            self.say(line)

    def assign(self, expression):
        self.say(f"{(name := self.name('t'))} = {expression}")
        self.live.append(name)
        return name

    def copy_of(self, tensor):
        """Or a view of it, or a narrowed copy. Either tensor may then be overwritten."""
        forms = NARROWINGS if self.happens(0.25) else COPIES_AND_VIEWS
        name = self.assign(self.one_of(*forms).format(t=tensor))
        if self.happens(0.45):
            self.say(self.write_to(self.one_of(name, name, tensor)))
        return name

    def disguised(self, tensor, factor=1):
        return self.copy_of(tensor) if self.happens(self.risk * factor) else tensor

    def let(self, expression):
        """One step."""
        name = self.assign(expression)
        if self.happens(self.risk):
            self.disturb()
        return self.disguised(name, 0.5)

    def any_value(self):
        return self.disguised(self.one_of(*self.values))
