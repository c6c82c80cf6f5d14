"""Finds, in a kernel's machine code, wgmmas that ptxas has miscompiled.

ptxas 12.8, which Triton 3.6 ships, has two such faults. Both give wrong numbers, and whether they
strike depends on register allocation, and so on the shapes that a kernel is compiled for.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastweight.runtime import unstable

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+) ?(.*?) ?;")
_COPIES = {"MOV", "CS2R", "LDL"}
_PACKERS = {"F2FP", "PRMT", "LOP3", "SEL", "LDSM", "LDS", "LDG", "HMUL2", "HFMA2"}
_WIDTHS = {"128": 4, "4": 4, "64": 2, "2": 2, "WIDE": 2, "CS2R": 2}  # in registers
_MOVED = "moved"  # from an ordinary register, where it is not followed
_VERDICT = "fastweight_miscompiles_2.json"  # in Triton's cache. A changed check needs a new name


class _Instruction(NamedTuple):
    guard: str
    name: str
    operands: str


_Code = dict[int, _Instruction]
_Value = set[int | str]  # the XOR of its terms, as registers are swapped by XOR
_Known = dict[str, _Value]


def _successors(code: _Code, address: int) -> list[int]:
    guard, name, operands = code[address]
    jumps = [int(operands.rpartition(" ")[2], 16)] if name.startswith("BRA") else []
    ends = not guard and (name == "EXIT" or (name == "BRA" and "P" not in operands))
    return jumps + [address + 16] * (not ends and address + 16 in code)


def _next(register: str, count: int = 1) -> str:
    return register if register == "URZ" else f"UR{int(register[2:]) + count}"


def _value(known: _Known, operand: str) -> _Value:
    if operand == "URZ" or re.fullmatch(r"-?0x\w+", operand):
        return {0 if operand == "URZ" else int(operand, 16) % 2**32}
    return known.get(operand, {operand})


def _upper_half(known: _Known, operand: str) -> _Value:
    """Of a 64-bit operand, which may be subtracted. Carries are ignored."""
    value = _value(known, _next(operand.lstrip("-")))
    return {~x if operand[0] == "-" and isinstance(x, int) else x for x in value}


def _sum(values: list[_Value]) -> _Value:
    """Empty, unless all are constants or moved."""
    terms = [term for value in values for term in value]
    numbers = [term for term in terms if isinstance(term, int)]
    if not len(values) == len(terms) == len(numbers) + terms.count(_MOVED):
        return set()
    return {_MOVED if _MOVED in terms else sum(numbers) % 2**32}


def _after(known: _Known, name: str, operands: str) -> _Known:
    """What is known of the uniform registers after an instruction."""
    registers = [x for x in operands.split(", ") if not re.fullmatch(r"!?U?P\w", x)]
    if not registers or not re.fullmatch(r"UR\d+", registers[0]):
        return known
    target, *sources = registers
    wide = ".WIDE" in name or name.endswith(".64")
    written: _Known = {register: set() for register in (target, _next(target, int(wide)))}
    if name == "R2UR":
        written[target] = {_MOVED}
    elif name in ("UMOV", "UIADD3.X"):
        written[target] = _sum([_value(known, x) for x in sources])
    elif name == "UIADD3.64":
        written[_next(target)] = _sum([_upper_half(known, x) for x in sources if "UR" in x])
    elif name == "ULOP3.LUT" and sources[3] == "0x3c":
        written[target] = _value(known, sources[0]) ^ _value(known, sources[1])
    return {register: x for register, x in (known | written).items() if x}


def _joined(a: _Known, b: _Known) -> _Known:
    """What holds on either of two paths."""
    if a is b:
        return a
    moved: _Known = {r: {_MOVED} for r in a.keys() & b.keys() if {_MOVED} in (a[r], b[r])}
    return {register: x for register, x in a.items() if x == b.get(register)} | moved


def _broken_descriptors(code: _Code) -> Iterator[int]:
    """Products whose descriptor is derived from one that only another branch computes.

    A descriptor's upper half is a constant, so constants are followed along every path.
    """
    before: dict[int, _Known] = {0: {}}
    pending = [0]
    while pending:
        address = pending.pop()
        guard, name, operands = code[address]
        known = _after(before[address], name, operands)
        known = _joined(known, before[address] if guard else known)
        for after in _successors(code, address):
            merged = _joined(known, before.get(after, known))
            if merged != before.get(after):
                before[after] = merged
                pending.append(after)

    for address, known in before.items():
        if product := re.match(r"\w+, (R\d+, )?gdesc\[(UR\d+)\]", code[address].operands):
            uppers = [_next(product[2], n) for n in ([3] if product[1] else [1, 3])]
            if any(_sum([_value(known, register)]) <= {0} for register in uppers):
                yield address


def _written(instruction: _Instruction) -> range:
    """The numbers of the ordinary registers that it writes."""
    if not (target := re.match(r"(?:P\w, )?R(\d+),", instruction.operands)):
        return range(0)
    if shape := re.match(r"HGMMA\.64x(\d+)", instruction.name):
        width = int(shape[1]) // 2
    else:
        width = max(_WIDTHS.get(word, 1) for word in instruction.name.split("."))
    return range(int(target[1]), int(target[1]) + width)


def _clobbered_operands(code: _Code) -> Iterator[int]:
    """Products whose left operand, held in registers for several uses, was overwritten.

    Each register is traced back along every path. A 16-bit operand is never the direct result of
    arithmetic, and the paths agree on the kind of instruction that makes it.
    """
    sources: dict[int, list[int]] = {address: [] for address in code}
    for address in code:
        for after in _successors(code, address):
            sources[after].append(address)
    written = {address: _written(instruction) for address, instruction in code.items()}

    def makers(address: int, register: int) -> Iterator[str]:
        seen, pending = set(), list(sources[address])
        while pending:
            if (address := pending.pop()) not in seen:
                seen.add(address)
                guard, name, _ = code[address]
                if register in written[address]:
                    yield "MOV" if "MOV" in name else name.partition(".")[0]
                if guard or register not in written[address]:
                    pending += sources[address]

    for address, (_, name, operands) in code.items():
        if name.startswith("HGMMA") and (product := re.match(r"\w+, R(\d+),", operands)):
            for register in range(int(product[1]), int(product[1]) + 4):
                kinds = set(makers(address, register)) - _COPIES
                if len(kinds) > 1 or ("TF32" not in name and not kinds <= _PACKERS):
                    yield address


def miscompiled_in(sass: str) -> list[str]:
    """Their addresses in the output of `cuobjdump -sass`."""
    if "HGMMA" not in sass:
        return []
    code = {int(address, 16): _Instruction(*rest) for address, *rest in _LINE.findall(sass)}
    return sorted({hex(x) for x in (*_broken_descriptors(code), *_clobbered_operands(code))})


def dump(cubin: bytes, option: str) -> str:
    """What `cuobjdump` says of a kernel's binary."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(cubin)
        command = [str(unstable.cuobjdump()), option, str(Path(folder, "kernel"))]
        return subprocess.check_output(command, text=True)


def miscompiled_wgmmas(compiled: Any) -> list[str]:
    """Their addresses in a compiled kernel. Finding them needs Triton's `cuobjdump`."""
    if (cubin := unstable.wgmma_cubin(compiled)) is None or unstable.cuobjdump() is None:
        return []
    verdict = unstable.cached_beside(
        compiled, _VERDICT, lambda: json.dumps(miscompiled_in(dump(cubin, "-sass")))
    )
    return json.loads(verdict)
