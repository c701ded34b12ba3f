"""The blocks that the patterns look for, and their near misses. Each takes and gives a [B, T, 16]."""

ACTIVATION_MODULES = [
    "nn.ReLU()",
    "nn.SiLU()",
    "nn.GELU()",
    "nn.GELU('tanh')",
    "nn.SiLU(True)",
    "nn.ReLU(True)",
]
ACTIVATIONS = [
    *["F.relu({t})", "F.silu({t})", "F.gelu({t})", "F.gelu({t}, approximate='tanh')"] * 2,
    "{t}.relu()",
    "{t} * torch.sigmoid({t})",
    "{t} / (1 + torch.exp(-{t}))",
    "{t} * torch.sigmoid(1.702 * {t})",
    "{t} * 0.5 * (1 + torch.erf({t} / math.sqrt(2)))",
    "0.5 * {t} * (1 + torch.tanh(math.sqrt(2 / math.pi) * ({t} + 0.044715 * {t} ** 3)))",
    "F.relu({t}).square()",
]
NEAR_ACTIVATIONS = [
    "{t} * torch.sigmoid(1.001 * {t})",
    "{t} * 0.5 * (1 + torch.erf({t} / 1.41))",
    "0.5 * {t} * (1 + torch.tanh(0.8 * ({t} + 0.044715 * {t} ** 3)))",
    "F.leaky_relu({t}, 1e-3)",
    "F.relu({t}).clamp(max=1)",
    "F.relu({t} - 1e-3)",
    "F.silu({t}.bfloat16()).to({t}.dtype)",
    "{t} * torch.sigmoid({t}).half().to({t}.dtype)",
]
# Each differs from ReLU by less than a rounding of 1, and the step after it makes that plain.
AMPLIFIED = [
    ("F.relu({t}) + 1e-8", "{t}.log() / 16"),
    ("F.relu({t}) + 1e-12", "{t}.log() / 16"),
    ("F.relu({t}) + 1e-20", "1e-20 / {t}"),
    ("F.relu({t}) - 1e-9", "{t}.sign()"),
    ("F.relu({t}) + 1e-9 * {t}", "({t} * 1e9).clamp(max=1)"),
    ("F.relu({t}) + 1e-8 * torch.sigmoid({t})", "({t} * 1e8).clamp(max=2)"),
]


def with_adapter(w, result, x, inputs, outputs):
    """As peft adds one, or as older libraries do."""
    rank, dtype = w.one_of(3, 8), w.one_of("dtype", "dtype", "torch.float32")
    down, up = [
        w.child(
            "lora",
            f"nn.Linear({sizes}, bias={w.happens(0.05)})",
            "{m}.weight.data.mul_(-1.5)",
            f"{{m}} = nn.Linear({sizes}, bias=False, dtype={dtype}).eval()",
        )
        for sizes in (f"{inputs}, {rank}", f"{rank}, {outputs}")
    ]
    if dtype == "dtype":
        term = w.let(f"{up}({w.let(f'{down}({w.disguised(x)})')})")
    else:
        narrow = w.let(f"F.linear({x}.float(), {down}.weight.float())")
        term = w.let(f"F.linear({narrow}, {up}.weight.float())")
    scale = w.one_of(1.0, w.setting(w.one_of(2, 0.3), 0.25), f"{x}.new_tensor(0.7)", None)
    term = w.let(f"{term} * {scale}") if scale else term
    total = w.one_of(*[f"{result} + {term}"] * 4, f"{term} + {result}", f"{result}.add_({term})")
    return w.let(f"{w.let(total)}.to({result}.dtype)" if w.happens(0.3) else f"({total}).to({x}.dtype)")


def product(w, x, inputs=16, outputs=16, as_layer=0.75):
    result = _plain_product(w, x, inputs, outputs, as_layer)
    for _ in range(w.one_of(0, 1, 1, 1, 2) if w.has_adapters else 0):
        result = with_adapter(w, result, x, inputs, outputs)
    return result


def _plain_product(w, x, inputs, outputs, as_layer):
    if w.happens(as_layer):
        made = f"{inputs}, {outputs}, dtype=dtype"
        changes = [
            "{m}.weight.data.mul_(-1.5)",
            f"{{m}}.weight = nn.Parameter(matrix({outputs}, {inputs}).to(dtype))",
            f"{{m}}.bias = nn.Parameter(vector({outputs}).to(dtype))",
            "{m}.bias = None",
            f"{{m}} = nn.Linear({made}).eval()",
            f"{{m}} = Doubled({made}).eval()",
            "{m} = nn.Sequential({m}, nn.Tanh()).eval()",
            "{m}.forward = lambda x, weight={m}.weight: F.linear(x, weight).tanh()",
            "nn.utils.parametrize.register_parametrization({m}, 'weight', nn.Tanh())",
        ]
        layer = w.child("fc", f"nn.Linear({inputs}, {outputs}, bias={w.happens(0.6)})", w.one_of(*changes))
        if w.happens(0.2):
            w.live.append(f"{layer}.weight.data")
        return w.let(f"{layer}({x})")
    form = w.one_of("linear", "linear", "matmul", "transposed", "addmm", "addmm")
    shape = (inputs, outputs) if form in ("matmul", "addmm") else (outputs, inputs)
    weight = w.parameter(f"matrix{shape}")
    if form in ("matmul", "transposed"):
        return w.let(f"{x} @ {weight}{'.T' * (form == 'transposed')}")
    bias = w.parameter(f"vector({outputs})")
    if form == "linear":
        return w.let(f"F.linear({x}, {weight}, {bias})")
    return w.let(f"torch.addmm({bias}, {x}.reshape(-1, {inputs}), {weight}).view(B, T, {outputs})")


def formula(w, text, x):
    return w.let(f"{w.own_child(text.format(t='x'), {})}({x})" if w.happens(0.4) else text.format(t=x))


def activation(w, x):
    kind = w.one_of(*["module"] * 3, *["formula"] * 4, "near miss", "amplified", "with a setting")
    if kind == "module":
        made = w.one_of(*ACTIVATION_MODULES)
        change = "{m}.approximate = 'tanh'" if made == "nn.GELU()" else "{m}.inplace = True"
        return w.let(f"{w.child('act', made, change, '{m} = nn.Tanh().eval()')}({x})")
    if kind == "amplified":
        nearly, amplifier = w.one_of(*AMPLIFIED)
        return w.let(amplifier.format(t=formula(w, nearly, x)))
    if kind == "with a setting":
        text, value, other = w.one_of(
            ("x * torch.sigmoid(self.setting * x)", 1, 2),
            ("x * torch.sigmoid(self.setting * x)", 1.702, 1.0),
            ("F.gelu(x, approximate=self.setting)", "none", "tanh"),
            ("getattr(F, self.setting)(x)", "relu", "silu"),
        )
        return w.let(
            f"{w.own_child(text, {'setting': repr(value)}, *[f'{{m}}.setting = {other!r}'] * 3)}({x})"
        )
    return formula(w, w.one_of(*ACTIVATIONS if kind == "formula" else NEAR_ACTIVATIONS), x)


def scaled(w, x):
    kind = w.one_of("vector", "vector", "number", "gate", "argument")
    if kind == "argument":
        w.arguments.add("gain")
        return w.let(f"{x} * gain")
    if kind == "number":
        return w.let(f"{x} {w.one_of('*', '/')} {w.setting(w.one_of(0.5, 2, 0.3, -1.0), 0.25)}")
    factor = w.parameter("vector()") if kind == "vector" else f"{w.any_value()}[:, :1]"
    return w.let(w.one_of(f"{x} * {factor}", f"{factor} * {x}", f"{x}.mul_({factor})"))


def with_residual(w, x, source):
    other = w.disguised(source) if w.happens(0.7) else w.any_value()
    if w.happens(w.risk):
        other = f"{w.child('act', 'nn.Hardsigmoid(inplace=True)')}({other})"
    usual = [f"{x} + {other}", f"{other} + {x}"] * 4
    rare = [f"{x}.add_({other})", f"{other}.add_({x})", f"torch.add({x}, {other}, alpha=2)", f"{x} - {other}"]
    return w.let(w.one_of(*usual, *rare, f"{x} + {other}[:1]", f"({x} + {other}.float()).to({x}.dtype)"))


def epilogue(w, x):
    result, steps = product(w, x), w.one_of("a", "a", "r", "r", "ar", "sr", "asr", "s", "sa", "ra")
    if w.happens(0.15):  # a fused product would read x after this
        with w.under(f"if {w.condition()}:"):
            w.say(w.write_to(x) if w.happens(0.7) else f"kept.append({result})")
    for step in steps:
        result = (
            with_residual(w, result, x) if step == "r" else {"a": activation, "s": scaled}[step](w, result)
        )
    return result


def wide_gate(w, x):
    """Wan's: the gate and the sum are in float32."""
    gate = w.let(f"{w.any_value()}[{w.one_of(':', ':1')}, :1].float() + {w.parameter('vector()')}.float()")
    result = w.let(product(w, x) + w.one_of("", ".float()"))
    result = w.let(f"{result} * {gate}") if w.happens(0.8) else result
    residual = w.let(f"{w.disguised(x)}.float()")
    total = w.let(w.one_of(f"{residual} + {result}", f"{result} + {residual}", f"{residual}.add_({result})"))
    return w.let(f"{total}.type_as({x})")


def permuted(w, x):
    """The last view is allowed only if the sum has the strides that torch gives it."""
    moved = w.let(f"{x}.contiguous().transpose(0, 1)")
    layer = w.child("fc", "nn.Linear(16, 16)")
    if w.happens(0.5):
        return w.let(f"({moved} + {layer}({moved})).transpose(0, 1).view(B, T * 16).view(B, T, 16)")
    return with_residual(w, w.let(f"{layer}({moved}).permute(1, 0, 2)"), x)


def joined(w, x):
    return with_residual(w, product(w, w.let(f"torch.cat(({x}, {w.any_value()}), -1)"), inputs=32), x)


def gated(w, x):
    if w.happens(0.3):
        both = product(w, x, outputs=32)
        parts = w.one_of(("[..., :16]", "[..., 16:]"), (".chunk(2, -1)[1]", ".chunk(2, -1)[0]"))
        gate, up = activation(w, w.let(both + parts[0])), w.let(both + parts[1])
    else:
        other = w.copy_of(x) if w.happens(0.3) else x
        gate, up = activation(w, product(w, x)), product(w, other)
    result = w.let(w.one_of(f"{gate} * {up}", f"{gate} * {up}", f"{up} * {gate}", f"{gate}.mul_({up})"))
    return with_residual(w, product(w, result), x) if w.happens(0.25) else result


def norm(w, x, width=16):
    eps, kind = w.one_of(1e-5, 1e-6, 1e-2), w.one_of("module", "module", "own", "call", "steps")
    bias = f"{{m}}.bias = nn.Parameter(vector({width}).to(dtype))"
    if kind == "module":
        made = w.one_of(
            f"nn.LayerNorm({width}, {eps}, bias={w.happens(0.5)})",
            f"nn.LayerNorm({width}, elementwise_affine=False)",
            f"nn.RMSNorm({width})",
            f"nn.RMSNorm({width}, {eps})",
        )
        weight = w.one_of("{m}.weight = None", bias.replace("bias", "weight"))
        return w.let(f"{w.child('norm', made, '{m}.eps = 0.1', bias, weight)}({x})")
    if kind == "own":
        normed = "x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)"
        text = w.one_of(f"self.weight * ({normed}).to(x.dtype)", f"({normed} * (1 + self.weight)).type_as(x)")
        return w.let(f"{w.own_child(text, {'weight': f'vector({width})', 'eps': eps}, '{m}.eps = 0.1')}({x})")
    weight, eps = w.parameter(f"vector({width})"), w.setting(eps, 0.1)
    if kind == "call":
        return w.let(f"F.{w.one_of('layer_norm', 'rms_norm')}({x}, ({width},), {weight}, eps={eps})")
    centred = w.let(f"{x} - {x}.mean(-1, keepdim=True)") if w.happens(0.4) else x
    usual = [f"{centred}.pow(2).mean(-1, keepdim=True)", f"({centred} * {centred}).mean(-1, True)"] * 2
    near = [f"{x}.var(-1, keepdim=True)", f"{centred}.pow(2).mean(-2, True)", f"{x}.pow(2).sum(-1, True)"]
    spread = w.let(w.one_of(*usual, *near, f"{x}.var(-1, keepdim=True, unbiased=False)"))
    forms = [f"* torch.rsqrt({spread} + {eps})"] * 2 + [f"/ ({spread} + {eps}).sqrt()"]
    normed = w.let(f"{centred} {w.one_of(*forms, f'/ ({spread}.sqrt() + {eps})')}")
    return w.let(f"{normed} * {weight}" + w.one_of("", "", " + 1e-3", f" + {weight}"))


def modulated(w, x):
    """A diffusion block's scale and shift."""
    scale, shift = [w.let(f"{w.any_value()}[:, :1]" + w.one_of("", "", ".float()")) for _ in range(2)]
    scaled = w.let(f"{norm(w, x)} * (1 + {scale})")
    return w.let(f"({scaled} + {shift}).to({x}.dtype)")


def post_norm(w, x):
    return norm(w, with_residual(w, product(w, x), x))


def pre_norm(w, x):
    """Only in 16 bits can the norm join the product."""
    normed = norm(w, x)
    if w.happens(0.25):
        view = w.one_of(
            "[:, -1:]", "[:, :1, :]", "[..., :1, :]", ".flip(-1)", ".flatten(0, 1).view(B, T, 16)"
        )
        last = product(w, w.let(normed + view), as_layer=1)
        return w.let(f"{last} + {x}")
    return w.one_of(product, product, epilogue, gated, qkv)(w, normed)


def buffer(w, value):
    return w.member("buffer", f"nn.Buffer({value})", "{m} = {m}.flip(-1)")


def rotation_by_pairs(w, pairs=4):
    """With one angle for each pair."""
    cos, sin = [w.assign(f"{buffer(w, f'torch.randn(8, {pairs})')}[:T]") for _ in range(2)]
    kind = w.one_of("complex", "stack", "cat", "assigned")
    signs = w.one_of(*["-+"] * 6, "+-", "++")
    if kind == "complex":
        w.say(f"{(angles := w.name('angles'))} = torch.complex({cos}.float(), {sin}.float())")

    def turn(x):
        if kind == "complex":
            paired = f"torch.view_as_complex({x}.float().contiguous().unflatten(-1, (-1, 2)))"
            return w.let(f"torch.view_as_real({paired} * {angles}).flatten(3).type_as({x})")
        cuts = (f":{pairs}", f"{pairs}:") if kind == "cat" else ("::2", "1::2")
        one, two = [w.let(f"{x}[..., {each}]") for each in cuts]
        sides = w.let(f"{one} * {cos} {signs[0]} {two} * {sin}"), f"{one} * {sin} {signs[1]} {two} * {cos}"
        if kind != "assigned":
            return w.let(f"torch.{kind}(({sides[0]}, {sides[1]}), -1).flatten(3)")
        w.say(f"{(out := w.name('t'))} = torch.empty_like({x})")
        for cut, side in zip(cuts, sides, strict=True):
            w.say(f"{out}[..., {cut}] = {side}")
            if w.happens(w.risk):
                w.disturb()
        return w.let(f"{out}.type_as({x})")

    return turn


def rotation(w):
    """A function that turns [B, heads, T, 8]."""
    if w.happens(0.35):
        return rotation_by_pairs(w)
    cos, sin = [w.assign(f"{buffer(w, 'torch.randn(8, 8)')}[:T]") for _ in range(2)]
    near = ["torch.cat(({t}[..., 4:], {t}[..., :4]), -1)", "torch.cat((-{t}[..., 3:], {t}[..., :3]), -1)"]
    partners = w.one_of(*["halves({t})", "halves({t})", "neighbours({t})"] * 2, *near)
    return lambda x: w.let(f"{x} * {cos} + {partners.format(t=w.disguised(x))} * {sin}")


def heads(w, x, count=2):
    return w.let(
        w.one_of(f"{x}.view(B, T, {count}, 8)", f"{x}.unflatten(-1, ({count}, 8))") + ".transpose(1, 2)"
    )


def merged(w, x):
    return w.let(f"{x}.transpose(1, 2).reshape(B, T, 16)")


def rotary(w, x):
    return merged(w, rotation(w)(heads(w, product(w, x) if w.happens(0.7) else x)))


def normed_rotary(w, x):
    """After a norm across the heads or of each, or on only a head's first half."""
    rms_norm = "nn.RMSNorm({}, 1e-6)".format
    where = w.one_of("across", "across", "each", "each", None)
    x = heads(w, w.let(f"{w.child('norm', rms_norm(16), '{m}.eps = 0.1')}({x})") if where == "across" else x)
    x = w.let(f"{w.child('norm', rms_norm(8), '{m}.eps = 0.1')}({x})") if where == "each" else x
    if where and w.happens(0.6):
        return merged(w, rotation(w)(x))
    turned, rest = rotation_by_pairs(w, 2)(w.let(f"{x}[..., :4]")), w.one_of(*["4:"] * 5, ":4")
    return merged(w, w.let(f"torch.cat(({turned}, {x}[..., {rest}]), -1)"))


def attend(w, q, k, v):
    """Every query sees its first key."""
    if mask := w.name("mask") if w.happens(0.3) else None:
        w.say(f"{mask} = torch.ones(T, {k}.shape[2], dtype=torch.bool).tril()")
    if w.happens(0.45):
        options = [""] * 2 + [", is_causal=True", f", scale={w.setting(0.5, 0.25)}"]
        return w.let(
            f"F.scaled_dot_product_attention({q}, {k}, {v}{f', {mask}' if mask else w.one_of(*options)})"
        )
    logits = w.let(f"{q} @ {k}.{w.one_of('mT', 'transpose(-1, -2)')}" + w.one_of("", " * 0.35", " / 8**0.5"))
    logits = f"{logits}.masked_fill(~{mask}, -math.inf)" if mask else logits
    usual = [f"{logits}.softmax(-1)"] * 3 + [f"F.softmax({logits}, -1, dtype=torch.float32).to({v}.dtype)"]
    near = f"({logits}.tanh() * 2).softmax({w.one_of(-1, -2)})"
    return w.let(f"{w.disguised(w.let(w.one_of(*usual, near)), 2)} @ {v}")


def attention(w, x):
    return merged(w, attend(w, *[heads(w, each) for each in (x, w.any_value(), w.any_value())]))


def copied_heads(w, x):
    """As Whisper has them."""
    q, k, v = [
        w.let(f"{heads(w, w.let(f'{each}.contiguous() * 2'))}.contiguous()") for each in (x, w.any_value(), x)
    ]
    result = w.let(f"F.scaled_dot_product_attention({q}, {k}, {v})")
    return w.let(f"{result}.view(B, 2 * T, 8).view(B, T, 16)") if w.happens(0.15) else merged(w, result)


def shared_mask(w, x):
    """Two layers of attention under one mask, or under two that are made alike. Every query sees key 0."""
    shown = w.assign(f"({w.any_value()}[:, None, :, :T] > 0)")
    built = w.one_of(shown, f"{shown}[:, :, :1]", f"{shown}[:1]") + " | (torch.arange(T) == 0)"
    mask = w.assign(built)
    del w.live[-2:]  # most disturbances are for floats
    for _ in range(2):
        q, k, v = [heads(w, each) for each in (x, w.any_value(), x)]
        own = w.one_of(mask, mask, f"{mask}.expand(B, 1, T, T)", f"({built})")
        x = merged(w, w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {own})"))
        if w.happens(0.3):
            w.say(
                w.one_of(
                    f"{mask}[..., 1:].logical_not_()",
                    f"{shown}.logical_not_()",
                    f"{mask}.data[..., 1:] = False",
                )
            )
    return x


def _caches(w, count):
    lengths = w.one_of(*[(9, 9)] * 5, (9, 10))
    names = [buffer(w, f"torch.randn(2, {count}, {length}, 8)") for length in lengths]
    names = names if w.has_one_batch_size else [w.assign(f"{each}[:B]") for each in names]
    w.live += names
    return names


def _write_caches(w, caches, k, v):
    start = w.member("start", "nn.Buffer(torch.tensor(1))")
    w.say(f"slots = torch.arange(T) + {start}")
    if w.happens(0.3):
        w.say(f"{start}.copy_(1 - {start})")
    forms = ["{c}.index_copy_(2, slots, {t}.to({c}.dtype))"] * 5
    form = w.one_of(*forms, "{c}[:, :, slots] = {t}.to({c}.dtype)", "{c}[:, :, :T].copy_({t})")
    for cache, new in zip(caches, (k, v), strict=True):
        w.say(form.format(c=cache, t=new))
        w.live.append(cache)
        if w.happens(w.risk):
            w.disturb()


def qkv(w, x):
    count, old = w.one_of(2, 2, 1), None
    if caches := _caches(w, count) if w.happens(0.5) else None:
        layer = w.child("fc", "nn.Linear(8, 8)")
        old = w.let(f"{layer}({w.one_of(*caches)}[:, :, 1:2])") if w.happens(0.4) else None
    if count == 2 and w.happens(0.15):
        w.say(f"parts = {product(w, x, outputs=48)}.view(B, T, 3, 2, 8).unbind(2)")
        q, k, v = [w.let(f"parts[{index}].transpose(1, 2)") for index in range(3)]
    elif count == 2 and w.happens(0.25):
        packed = product(w, x, outputs=48)
        w.say(f"ranges = {packed}.chunk(3, -1)")
        q, k, v = [heads(w, f"ranges[{index}]") for index in range(3)]
    else:
        q, k, v = [
            heads(w, product(w, w.disguised(x), outputs=8 * n, as_layer=0.95), n) for n in (2, count, count)
        ]
    if w.happens(0.25):
        q, k = [
            w.let(f"{w.child('norm', 'nn.RMSNorm(8, 1e-6)', '{m}.eps = 0.1')}({each})") for each in (q, k)
        ]
    if w.happens(0.35):
        q, k = map(rotation(w), (q, k))
    if caches:
        _write_caches(w, caches, k, v)
    if w.happens(0.4):
        k, v = [w.let(f"{each}[:, :, :9]") for each in caches] if caches else (k, v)
        if count == 1:
            k, v = [w.let(f"{each}.repeat_interleave(2, 1)") for each in (k, v)]
        q = attend(w, q, k, v)
    elif not caches:
        w.say(f"kept += [{k}, {v}]")
    return merged(w, w.let(f"{old} + {q}") if old else q)


def adapted(w, x):
    w.has_adapters = True
    result = w.one_of(epilogue, epilogue, gated, qkv)(w, x)
    w.has_adapters = False
    return result


def patches(w, x):
    made = w.one_of(
        *["nn.Conv2d(1, 4, 2, stride=2)"] * 3, "nn.Conv2d(1, 4, 2, stride=2, padding=1, dilation=3)"
    )
    image = w.let(f"{w.child('conv', made, '{m}.bias = None')}({x}.reshape(B * T, 1, 4, 4))")
    return w.let(f"{image}.flatten(2).transpose(1, 2).reshape(B, T, 16)")


def stem(w, x):
    result = w.let(f"{x}.transpose(1, 2)" + w.one_of("", ".contiguous()"))
    for _ in range(w.one_of(1, 2)):
        made = w.one_of("3, padding=1", "3, padding=2, dilation=2", "1", "3, padding=1, groups=2")
        conv = w.child("conv", f"nn.Conv1d(16, 16, {made})", "{m}.bias = None")
        result = activation(w, w.let(f"{conv}({result})"))
    result = w.let(f"{result}.view(B, 16 * T).view(B, 16, T)" if w.happens(0.15) else result)
    return product(w, w.let(f"{result}.permute(0, 2, 1) + {w.parameter('vector()')}"))


def sequential(w, x):
    steps = f"nn.Linear(16, 24), {w.one_of(*ACTIVATION_MODULES)}, nn.Dropout(), nn.Linear(24, 16)"
    changes = ["{m}[1] = nn.Tanh()", "{m}.append(nn.ReLU())", "del {m}[1]", "{m}[2].train()"]
    return with_residual(w, w.let(f"{w.child('mlp', f'nn.Sequential({steps})', *changes)}({x})"), x)


def _either(w, x, first, second):
    result = w.name("t")
    for heading, write in (first, second):
        with w.under(heading):
            w.say(f"{result} = {write(w, x)}")
    w.live.append(result)
    return result


def branch(w, x):
    other = w.one_of(epilogue, activation, lambda w, x: x)
    return _either(w, x, (f"if {w.condition()}:", w.one_of(epilogue, gated, norm)), ("else:", other))


def caught(w, x):
    """The layer may have the wrong width, and its result is used only after the handler."""
    layer = w.child("fc", f"nn.Linear({w.one_of(16, 12)}, 16)")
    attempt, handler = (
        ("try:", lambda w, x: f"{layer}({x})"),
        ("except RuntimeError:", lambda w, x: f"{x} * 2"),
    )
    return with_residual(w, _either(w, x, attempt, handler), x)


def in_a_mode(w, x):
    mode = w.one_of("no_grad()", "autocast('cpu', torch.bfloat16)", "autocast('cpu', enabled=False)")
    result = w.name("t")
    with w.under(f"with torch.{mode}:"):
        w.say(f"{result} = {product(w, x)}")
    return w.let(f"{with_residual(w, result, x) if w.happens(0.5) else activation(w, result)}.to({x}.dtype)")


# With a disturbance after as many of their steps, these would hardly ever be fused.
CALMER = {
    normed_rotary: 0.4,
    modulated: 0.5,
    wide_gate: 0.5,
    shared_mask: 0.3,
    adapted: 0.25,
    qkv: 0.2,
    gated: 0.5,
    attention: 0.6,
    post_norm: 0.5,
    pre_norm: 0.4,
    rotary: 0.6,
}
# With how often each is chosen. The long ones take most of the time.
FRAGMENTS = {
    epilogue: 28,
    gated: 12,
    norm: 12,
    post_norm: 4,
    pre_norm: 4,
    qkv: 9,
    attention: 7,
    rotary: 4,
    permuted: 4,
    joined: 2,
    patches: 2,
    sequential: 3,
    branch: 5,
    caught: 3,
    in_a_mode: 3,
    adapted: 8,
    shared_mask: 3,
    wide_gate: 4,
    modulated: 4,
    normed_rotary: 4,
    copied_heads: 2,
    stem: 2,
}
