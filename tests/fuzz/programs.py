"""Random programs in the kernel language, as text that plain Python also runs."""

from typing import NamedTuple

INTS, FLOATS, FLAGS = ("a", "b", "c", "d"), ("x", "y"), ("p", "q")
SLOTS = 4
# No integer passes int32, and every float is a small multiple of a sixteenth, so Python's numbers give the same bits.
_LIMIT = 40_000


class Term(NamedTuple):
    text: str
    bound: int = 1000


class Writer:
    """Writes `def program(n, m, memory)`, in which `memory` has `SLOTS` integers of its own."""

    def __init__(self, rng):
        self.rng, self.counters, self.names = rng, [], 0

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def slot(self, depth):
        return f"memory[{self.integer(depth).text} % {SLOTS}]"

    def integer(self, depth):
        if depth <= 0:
            number = int(self.rng.integers(-9, 10))
            return Term(
                self.choice([*INTS, *self.counters, "n", "m", f"({number})", "pair[0]", "tile[0, 1]", "memory[1]"])
            )
        (a, most), (b, other) = self.integer(depth - 1), self.integer(self.rng.integers(depth))
        divisor = self.choice(["2", "8", "3", "-4", "-7", f"({b} or 5)", f"(abs({b}) + 1)"])
        term = self.choice(
            [
                lambda: Term(f"({a} {self.choice('+-')} {b})", most + other),
                lambda: Term(f"({a} * {b})", most * other),
                lambda: Term(f"({a} {self.choice(['//', '%'])} {divisor})", max(most, other) + 8),
                lambda: Term(f"({a} {self.choice('&|^')} {b})", 2 * max(most, other)),
                lambda: Term(f"({a} {self.choice(['<<', '>>'])} ({b} & 3))", 8 * most),
                lambda: Term(f"{self.choice(['-', '~', 'abs'])}({a})", most + 1),
                lambda: Term(f"({a} {self.choice(['and', 'or'])} {b})", max(most, other)),
                lambda: Term(f"{self.choice(['minimum', 'maximum'])}({a}, {b})", max(most, other)),
                lambda: Term(f"({a} if {self.condition(depth - 1)} else {b})", max(most, other)),
                lambda: Term(f"where({self.condition(depth - 1)}, {a}, {b})", max(most, other)),
                lambda: Term(f"({a} + {self.condition(depth - 1)})", most + 1),
                lambda: Term(f"({a} ** 2)", most**2),
                lambda: Term(self.slot(depth - 1)),
                lambda: Term(f"helper(({a}) % 50, memory)"),
            ]
        )()
        return term if term.bound < _LIMIT else Term(f"(({term.text}) % 1999 - 999)")

    def stored(self, depth):
        text, bound = self.integer(depth)
        return text if bound <= 1000 else f"({text}) % 1999 - 999"

    def real(self, depth):
        if depth <= 0:
            return self.choice([*FLOATS, "0.75", "(-2.5)", f"({self.choice(INTS)} % 64 / 4)"])
        a, b = self.real(depth - 1), self.real(0)
        return self.choice(
            [
                f"({a} {self.choice('+-')} {b})",
                f"({a} {self.choice(['//', '%'])} ({b} or 1.5))",
                f"abs(-{a})",
                f"floor({a} * {b} % 32)",
                f"({a} if {self.condition(depth - 1)} else {b})",
                f"minimum({a}, {b})",
            ]
        )

    def condition(self, depth):
        relation = self.choice(["<", "<=", "==", "!=", ">", ">="])
        if depth <= 0:
            return self.choice([*FLAGS, f"({self.integer(0).text} {relation} {self.integer(0).text})"])
        return self.choice(
            [
                lambda: f"({self.integer(depth).text} % 5 {relation} 2)",
                lambda: f"({self.real(depth)} {relation} {self.real(0)})",
                lambda: f"({self.integer(0).text} < {self.integer(depth - 1).text} {relation} {self.integer(0).text})",
                lambda: (
                    f"({self.condition(depth - 1)} {self.choice(['and', 'or', '&', '|', '^'])} {self.condition(0)})"
                ),
                lambda: f"(not {self.condition(depth - 1)})",
            ]
        )()

    def assignment(self):
        depth, (first, second) = self.rng.integers(4), self.rng.permutation(INTS)[:2]
        return self.choice(
            [
                lambda: f"{first} = {self.stored(depth)}",
                lambda: f"{first} = {self.stored(depth)}",
                lambda: f"{first} {self.choice(['%= 7', '//= -3', '>>= 1', '&= 255'])}",
                lambda: f"{first}, {second} = {second}, {self.choice([first, self.stored(1)])}",
                lambda: f"{self.choice(FLOATS)} = {self.real(min(depth, 2))} % 64 - 16",
                lambda: f"{self.choice(FLAGS)} = {self.condition(depth)}",
                lambda: f"pair = (pair[1], {self.stored(depth)})",
                lambda: f"tile[0, {self.choice('01')}] = {self.stored(depth)}",
                lambda: f"{self.slot(1)} = {self.stored(depth)}",
                lambda: f"{self.slot(1)} //= 2",
            ]
        )()

    def loop(self, depth):
        self.names += 1
        name, kind = f"i{self.names}", self.choice(["range", "range", "while", "unrolled"])
        bounds = [f"{self.integer(1).text} % 7 - 2" for _ in range(2)] + [
            self.choice(["2", "-1", "-3", "(m % 5 - 2 or 1)"])
        ]
        head = {
            "range": [f"for {name} in range({', '.join(bounds[: self.rng.integers(1, 4)])}):"],
            "unrolled": [f"for {name} in unrolled(2):"],
            "while": [f"{name} = 0", f"while {name} < 4 and {self.condition(1)}:", f"    {name} += 1"],
        }[kind]
        self.counters.append(name)
        # An unrolled loop cannot break on a device value.
        body = self.block(depth - 1, can_break=kind != "unrolled")
        self.counters.pop()
        return head + body

    def statement(self, depth, can_break):
        kind = self.choice(["assign"] * 3 + ["if", "if", "loop", "loop", "leave"]) if depth > 0 else "assign"
        if kind == "assign":
            return [self.assignment()]
        if kind == "loop":
            return self.loop(depth)
        lines = [f"if {self.condition(self.rng.integers(3))}:", *self.block(depth - 1, can_break)]
        if kind == "leave":
            return [*lines, "    " + self.choice([f"return {self.stored(1)}", *["break", "continue"] * 2 * can_break])]
        for head in (f"elif {self.condition(1)}:", "else:"):
            lines += [head, *self.block(depth - 1, can_break)] if self.rng.random() < 0.4 else []
        return lines

    def block(self, depth, can_break, least=1):
        statements = [self.statement(depth, can_break) for _ in range(least + self.rng.integers(3))]
        return [f"    {line}" for statement in statements for line in statement]

    def program(self):
        starts = [f"{name} = {self.choice(['n', 'm', '0', '3', '-5'])}" for name in INTS]
        starts += ["x, y, p, q, pair = n / 4, 0.5, True, n < m, (1, m)", "tile = RegisterTile(1, 2, 'int32')"]
        total = "a + 3 * b + 5 * c + 7 * d + 11 * p + 13 * q + 17 * pair[1] + 19 * tile[0, 0] + 4 * x + 8 * y"
        return "\n".join(
            [
                "@device",
                "def helper(k, memory):",
                "    if k > 30:",
                "        return k - 40",
                "    memory[k % 2] = k",
                "    return memory[0]",
                "@device",
                "def program(n, m, memory):",
                *(f"    {line}" for line in starts),
                *self.block(3, False, least=4),
                f"    return {total}",
                "",
            ]
        )


def typed_expression(rng, dtype, depth):
    """An expression of the integers `u` and `v`, that NumPy can evaluate, and in which no signed result overflows."""
    if depth == 0:
        return f"{rng.choice(['u', 'v'])}.astype('{dtype}')"
    other, unsigned = rng.choice(["int", "uint"]) + rng.choice(["8", "16", "32", "64"]), "u" + dtype.removeprefix("u")
    a, b = typed_expression(rng, dtype, depth - 1), typed_expression(rng, dtype, rng.integers(depth))
    divisor = rng.choice(["4", "7", f"(({b} & 63) + 1)", *[f"(-2 - ({b} & 63))"] * (dtype != unsigned)])
    choices = [
        f"({a}.astype('{unsigned}') {rng.choice(list('+-*'))} {b}.astype('{unsigned}')).astype('{dtype}')",
        f"({a}.astype('{unsigned}') << ({b} & 7).astype('{unsigned}')).astype('{dtype}')",
        f"({a} {rng.choice(list('&|^'))} {b})",
        f"(~{a})",
        f"({a} >> ({b} & 7))",
        f"({a} {rng.choice(['//', '%'])} {divisor})",
        f"{rng.choice(['minimum', 'maximum'])}({a}, {b})",
        f"where({a} {rng.choice(['<', '>=', '=='])} {b}, {b}, ~{b})",
        f"(({a} > 3) ^ ({b} < 9)).astype('{dtype}')",
        f"{typed_expression(rng, other, depth - 1)}.astype('{dtype}')",
    ]
    return rng.choice(choices)


def weak_expression(rng, depth):
    """A positive expression of a float `x`, a Python float `a`, an integer `i` and literals that float32 rounds.

    Nothing cancels in it, so each step adds little to its relative error.
    """
    if depth == 0:
        return str(rng.choice(["x", "a", "a", "0.1", "2.3", "(i / 7)", "(i * 0.3)"]))
    p, q = weak_expression(rng, depth - 1), weak_expression(rng, rng.integers(depth))
    condition = rng.choice(["x > 1", "i & 1", "a < 0.7"])
    choices = [
        f"({p} {rng.choice(list('+*/'))} {q})",
        f"where({condition}, {p}, {q})",
        f"({p} if {condition} else {q})",
        f"{rng.choice(['minimum', 'maximum'])}({p}, {q})",
        f"{rng.choice(['sqrt', 'log1p', 'tanh'])}({p})",
        f"summed({p}, i % 3)",
    ]
    return str(rng.choice(choices))


def weak_program(rng):
    """`def program(x, a, i)`, which gives a `weak_expression`."""
    return f"""
@device
def summed(term, count):
    total = 0.1
    for _ in range(count):
        total += term
    return total

@device
def program(x, a, i):
    return {weak_expression(rng, 4)}
"""
