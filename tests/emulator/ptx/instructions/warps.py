"""A lane's part in warp operations: it leaves its operands for the scheduler, stops, and picks up its results."""

from .. import layout
from ..layout import Event
from .accesses import locate, read_address, readable
from .table import instruction

_SHUFFLES = ("up", "down", "bfly", "idx")
_VOTES = ("all", "any", "uni", "ballot")
_ALL_LANES = "-1"


def _meet(code, event, variant, mask, operands):
    code.set_thread_field("mask", code.read(mask, "u32"))
    for index, value in enumerate(operands):
        code.set_thread_field("operands", value, index)
    code.stop(event, variant)


@instruction(r"bar\.warp\.sync")
def warp_barrier(code, mask):
    _meet(code, Event.WARP_BARRIER, 0, mask, [])


@instruction(rf"shfl\.sync\.({'|'.join(_SHUFFLES)})\.b32")
def shuffle(code, mode, d, a, b, c, mask):
    lane, b, c = code.lane().view("s32"), code.read(b, "s32") & 31, code.read(c, "s32")
    segment_mask = c >> 8 & 31
    first = lane & segment_mask
    bound = first | c & 31 & ~segment_mask
    if mode == "up":
        source = lane - b
    else:
        source = lane + b if mode == "down" else lane ^ b if mode == "bfly" else first | b & ~segment_mask
    in_range = source >= bound if mode == "up" else source <= bound
    d, _, predicate = d.partition("|")
    operands = [code.read(a, code.moved_as(a, "b32")), in_range.select(source, lane)]
    if predicate:
        code.write(predicate, in_range)
    _meet(code, Event.SHUFFLE, _SHUFFLES.index(mode), mask, operands)
    code.write(d, code.result(0, code.moved_as(d, "b32")))


@instruction(r"vote\.sync\.(all|any|uni)\.pred")
@instruction(r"vote\.sync\.(ballot)\.b32")
def vote(code, mode, d, a, mask):
    _meet(code, Event.VOTE, _VOTES.index(mode), mask, [code.read(a, "pred").to("u32")])
    ballot, voters = code.result(0), code.result(1)
    everyone, no_one = ballot.eq(voters), ballot.eq(0)
    code.write(d, {"all": everyone, "any": ~no_one, "uni": everyone | no_one, "ballot": ballot}[mode])


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(?:\.(shared)(?:::cta)?)?\.b16")
def load_matrix(code, count, transposed, space, d, a):
    """A lane reads its row as it arrives, because the instruction does not order other lanes' writes before it."""
    count, address = int(count), read_address(code, a, space)
    has_no_row = code.lane() >= 8 * count
    row = locate(code, "shared", address if space else address - layout.WINDOWS["shared"], 16, unless=has_no_row)
    row = readable(code, "shared", code.assign(f"select {has_no_row}, ptr %block, ptr {row}"), 16)
    variant = count | (layout.MATRIX_TRANSPOSED if transposed else 0)
    _meet(code, Event.LOAD_MATRIX, variant, _ALL_LANES, [code.load("b128", row)])
    for index, target in enumerate(code.elements(d, count)):
        code.write(target, code.result(index))


@instruction(r"mma\.sync\.aligned\.m16n8k(16|32)\.row\.col(\.satfinite)?\.s32\.([su])8\.([su])8\.s32")
def matrix_multiply_add(code, depth, saturates, a_sign, b_sign, d, a, b, c):
    depth = int(depth)
    for first, operand, count in ((0, a, depth // 8), (4, b, depth // 16), (6, c, 4)):
        for index, element in enumerate(code.elements(operand, count), first):
            code.set_thread_field("operands", code.read(element, "b32"), index)
    variant = (a_sign == "s") * layout.MMA_A_SIGNED | (b_sign == "s") * layout.MMA_B_SIGNED
    variant |= (depth == 32) * layout.MMA_K32 | bool(saturates) * layout.MMA_SATURATES
    _meet(code, Event.MMA, variant, _ALL_LANES, [])
    for index, target in enumerate(code.elements(d, 4)):
        code.write(target, code.result(index))
