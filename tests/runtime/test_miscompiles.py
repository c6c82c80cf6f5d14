"""The check of Hopper machine code, on the faults that ptxas 12.8 made, cut down."""

import pytest

from fastweight.runtime.miscompiles import miscompiled_in

PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R60, gdesc[UR4], RZ, !UPT, gsb0"
OPERAND = [f"PRMT R{n}, R2, 0x5410, R3" for n in range(60, 64)]
DESCRIPTOR = "UIADD3.X UR7, URZ, 0x40000040, URZ, UP0, !UPT"
SWAP = [f"ULOP3.LUT UR{n}, UR6, UR7, URZ, 0x3c, !UPT" for n in (6, 7, 6)]
SUBTRACTION = ["UMOV UR5, URZ", "UIADD3.64 UR6, UR4, -UR8, URZ", PRODUCT]
PROGRAMS = {
    "sound": ([*OPERAND, DESCRIPTOR, PRODUCT, PRODUCT, "@P1 BRA 0x50"], []),
    "registers swapped": ([*OPERAND, "UMOV UR6, 0x40000040", *SWAP, PRODUCT], []),
    "constant subtracted": ([*OPERAND, "UMOV UR9, 0x7fffffdf", *SUBTRACTION], []),
    "unset register subtracted": ([*OPERAND, *SUBTRACTION], ["0x60"]),
    "descriptor of the other arm": (
        [
            *OPERAND,
            "ULDC.64 UR6, c[0x0][0x290]",
            "@P5 BRA 0x90",
            DESCRIPTOR,
            PRODUCT,
            "EXIT",
            PRODUCT,
        ],
        ["0x90"],
    ),
    "constant set too late": (
        [
            *OPERAND,
            "FMUL R61, R2, R3",
            DESCRIPTOR,
            PRODUCT,
            "IMAD.MOV.U32 R61, RZ, RZ, RZ",
            PRODUCT,
        ],
        ["0x60"],
    ),
    "overwritten in a loop": (
        [*OPERAND, DESCRIPTOR, PRODUCT, "MUFU.EX2 R62, R24", "@P1 BRA 0x50"],
        ["0x50"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_known_faults(name):
    lines, expected = PROGRAMS[name]
    sass = "\n".join(f"/*{16 * n:04x}*/  {line} ;" for n, line in enumerate([*lines, "EXIT"]))
    assert miscompiled_in(sass) == expected


def test_the_rewrite_for_racecheck_keeps_each_count_and_the_bytes():
    arrivals = pytest.importorskip("support.arrivals")
    expect = "@%p2 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r2], 8192;"
    rewritten = arrivals.by_every_thread(
        "@%p1 mbarrier.init.shared::cta.b64 [%r1], 2; bar.sync 2, 128;"
        f" @%p1 mbarrier.arrive.shared::cta.b64 _, [%r1]; {expect}"
    )
    assert rewritten == (
        "@%p1 mbarrier.init.shared::cta.b64 [%r1], 512; bar.sync 2, 128;"
        f" mbarrier.arrive.shared::cta.b64 _, [%r1], 2; {expect}"
        " @%p2 mbarrier.arrive.shared::cta.b64 _, [%r2], 255;"
    )
