"""Finds, in the output of `cuobjdump -sass`, Hopper products that ptxas 12.8 has miscompiled."""

import re

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+) ?(.*?) ?;")
_MOVED = "moved"  # from an ordinary register, where it is not followed


def _next(register, count=1):
    return register if register == "URZ" else f"UR{int(register[2:]) + count}"


def _value(known, operand):
    """The XOR of a set of terms, as registers are swapped by XOR. A number is a constant."""
    if operand == "URZ" or re.fullmatch(r"-?0x\w+", operand):
        return {0 if operand == "URZ" else int(operand, 16) % 2**32}
    return known.get(operand, {operand})


def _sum(values):
    terms = [term for value in values for term in value]
    if len(terms) == len(values) and all(type(term) is int or term == _MOVED for term in terms):
        return {_MOVED if _MOVED in terms else sum(terms) % 2**32}
    return None


def _after(known, name, operands):
    """What is known of the uniform registers after an instruction."""
    target, *sources = [x for x in operands if not re.fullmatch(r"!?U?P\w", x)] or [""]
    if not re.fullmatch(r"UR\d+", target):
        return known
    wide = ".WIDE" in name or name.endswith(".64")
    written = dict.fromkeys([target, _next(target)] if wide else [target])
    if name == "R2UR":
        written[target] = {_MOVED}
    elif name in ("UMOV", "UIADD3.X"):
        written[target] = _sum([_value(known, x) for x in sources])
    elif name == "UIADD3.64":
        written[_next(target)] = _sum([_value(known, _next(x)) for x in sources if x[0] == "U"])
    elif name == "ULOP3.LUT" and sources[3] == "0x3c":
        written[target] = _value(known, sources[0]) ^ _value(known, sources[1])
    return {register: x for register, x in (known | written).items() if x}


def _joined(a, b):
    """What holds on either of two paths."""
    if a is b:
        return a
    moved = {r: {_MOVED} for r in a.keys() & b.keys() if {_MOVED} in (a[r], b[r])}
    return {register: x for register, x in a.items() if x == b.get(register)} | moved


def broken_descriptors(sass):
    """Products whose descriptor is derived from one that only another branch computes.

    A descriptor's upper half is a constant, so constants are followed along every path.
    """
    code = {int(address, 16): rest for address, *rest in _LINE.findall(sass)}
    before, pending = {0: {}}, [0]
    while pending:
        address = pending.pop()
        guard, name, operands = code[address]
        known = _after(before[address], name, operands.split(", "))
        known = _joined(known, before[address] if guard else known)
        jumps = [int(operands.rpartition(" ")[2], 16)] if name.startswith("BRA") else []
        ends = not guard and (name == "EXIT" or (name == "BRA" and "P" not in operands))
        for after in jumps + [address + 16] * (not ends and address + 16 in code):
            merged = _joined(known, before.get(after, known))
            if merged != before.get(after):
                before[after] = merged
                pending.append(after)

    broken = []
    for address, known in before.items():
        if product := re.match(r"\w+, (R\d+, )?gdesc\[(UR\d+)\]", code[address][2]):
            uppers = [_next(product[2], n) for n in ([3] if product[1] else [1, 3])]
            if any(_sum([_value(known, register)]) in (None, {0}) for register in uppers):
                broken.append(hex(address))
    return sorted(broken)


def lost_constants(sass):
    """Products that share a left operand with an earlier one, and disagree on a constant in it."""
    writers, operands, lost = {}, {}, []  # a writer is a constant, or an instruction's address
    for address, _, name, text in _LINE.findall(sass):
        if product := name.startswith("HGMMA") and re.match(r"\w+, R(\d+),", text):
            now = [writers.get(int(product[1]) + n) for n in range(4)]
            pairs = list(zip(now, operands.get(product[1], now), strict=True))
            shared = any(a == b and type(a) is int for a, b in pairs)
            if shared and any(a != b and str in (type(a), type(b)) for a, b in pairs):
                lost.append(f"0x{address}")
            operands[product[1]] = now
        elif target := re.match(r"(?:P\w, )?R(\d+),", text):
            constant = "MOV" in name and re.fullmatch(r"R\d+, (?:RZ, RZ, )?(RZ|0x\w+)", text)
            width = {"128": 4, "4": 4, "64": 2, "2": 2}.get(name.rpartition(".")[2], 1)
            for n in range(2 if name == "CS2R" else width):
                zero = name == "CS2R" and "RZ"
                writers[int(target[1]) + n] = zero or (
                    constant[1] if constant else int(address, 16)
                )
    return lost


def miscompiled_products(sass):
    return broken_descriptors(sass) + lost_constants(sass)
