"""Loads, stores, atomics and asynchronous copies. Each checks its bounds and its alignment."""

from ..layout import BLOCK, NUM_PAGES, PAGE, PAGE_BITS, SPACE_START, THREAD, WINDOWS, Event, offset_of
from ..parser import number
from ..values import BITS
from .table import expect, instruction

_TYPE = r"([bsu](?:8|16|32|64)|f32|f64)"
_SCOPE = r"\.(?:cta|gpu|sys)"
_EVICTION = r"(?:\.L1::(?:evict_(?:normal|unchanged|first|last)|no_allocate))?"
_PREFETCH_SIZE = r"(?:\.L2::(?:64|128|256)B)?"
_ATOMIC = rf"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:{_SCOPE})?(?:\.(global|shared))?(?:{_SCOPE})?"
_UPDATES = {
    "add": lambda old, b: old + b,
    "and": lambda old, b: old & b,
    "or": lambda old, b: old | b,
    "xor": lambda old, b: old ^ b,
    "min": lambda old, b: old.min(b),
    "max": lambda old, b: old.max(b),
    "inc": lambda old, b: (old >= b).select(0, old + 1),
    "dec": lambda old, b: (old.eq(0) | (old > b)).select(b, old - 1),
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: old.eq(b).select(c, old),
}


def read_address(code, operand, space):
    expect(operand[0] + operand[-1] == "[]")
    base, _, offset = operand[1:-1].partition("+")
    offset = number(offset or "0")
    expect(offset is not None)
    if code.width(base) == 32:
        expect(space in WINDOWS)
        return (code.read(base, "u32") + offset).to("u64")
    if variable := code.variables.get(base):
        expect(space in (None, variable.space))
        offset += 0 if space else WINDOWS.get(variable.space, 0)
    return code.read(base, "u64") + offset


def _find_global(code, address, num_bytes):
    """Returns whether the bytes are inside an allocation, and their host address."""
    page = code.pointer("%pages", (address >> PAGE_BITS & NUM_PAGES - 1) << PAGE.itemsize.bit_length() - 1)
    offset = address - code.load("u64", page, offset_of(PAGE, "start"))
    is_inside = (offset | num_bytes - 1) < code.load("u64", page, offset_of(PAGE, "num_bytes"))
    host = code.assign(f"load ptr, ptr {code.pointer(page, offset_of(PAGE, 'host'))}")
    return is_inside, code.pointer(host, offset)


def _find_in_space(code, space, address, num_bytes):
    offset = address - SPACE_START
    if space == "shared":
        size, host = code.block_field("shared_bytes", "u64"), code.pointer("%block", offset_of(BLOCK, "shared"))
    else:
        size, host = code.space_bytes[space], "%frame" if space == "local" else code.block_field("parameters", "ptr")
    return (offset | num_bytes - 1) < size, code.pointer(host, offset)


def _find_generic(code, address, num_bytes, writes):
    is_inside, host = _find_global(code, address, num_bytes)
    for space in code.generic_spaces - ({"param"} if writes else set()):
        is_here, here = _find_in_space(code, space, address - WINDOWS[space], num_bytes)
        is_inside, host = is_inside | is_here, code.assign(f"select {is_here}, ptr {here}, ptr {host}")
    return is_inside, host


def locate(code, space, address, num_bytes, writes=False, unless=None):
    """Returns a host pointer to the bytes, after code that faults if they are misaligned or out of bounds."""
    if space in WINDOWS:
        is_inside, host = _find_in_space(code, space, address, num_bytes)
    elif space:
        is_inside, host = _find_global(code, address, num_bytes)
    else:
        is_inside, host = _find_generic(code, address, num_bytes, writes)
    is_good = is_inside & (address & num_bytes - 1).eq(0) if num_bytes > 1 else is_inside
    code.require(is_good if unless is None else is_good | unless, Event.BAD_ACCESS, address)
    return host


def readable(code, space, host, num_bytes):
    """Returns where to load from. When races are sought, the scheduler fetches the bytes."""
    if not _may_race(code, space):
        return host
    _hand_over(code, host)
    code.stop(Event.LOAD, num_bytes)
    return _staged(code)


def _may_race(code, space):
    return code.finds_races and space in ("global", "shared", None)


def _hand_over(code, host):
    code.set_thread_field("address", code.value("u64", f"ptrtoint ptr {host} to i64"))


def _staged(code):
    return code.pointer("%thread", offset_of(THREAD, "results"))


@instruction(
    rf"ldu?(?:\.weak|\.volatile|\.(?:relaxed|acquire){_SCOPE})?(?:\.(global|shared|local|const|param))?"
    rf"(?:\.(?:ca|cg|cs|lu|cv))?(?:(?:(?<=global)|(?<=global\.c[ags]))\.nc)?{_EVICTION}{_PREFETCH_SIZE}"
    rf"(?:\.v([24]))?\.{_TYPE}"
)
def load(code, space, count, type, d, a):
    targets, size = code.elements(d, int(count or 1)), BITS[type] // 8
    expect(size * len(targets) <= 16)
    host = locate(code, space, read_address(code, a, space), size * len(targets))
    host = readable(code, space, host, size * len(targets))
    for index, target in enumerate(targets):
        code.write(target, code.load(code.moved_as(target, type), host, size * index), may_be_wider=True)


@instruction(
    rf"st(?:\.weak|\.volatile|\.(?:relaxed|release){_SCOPE})?(?:\.(global|shared|local))?(?:\.(?:wb|cg|cs|wt))?"
    rf"{_EVICTION}(?:\.v([24]))?\.{_TYPE}"
)
def store(code, space, count, type, a, b):
    sources, size = code.elements(b, int(count or 1)), BITS[type] // 8
    expect(size * len(sources) <= 16)
    host = locate(code, space, read_address(code, a, space), size * len(sources), writes=True)
    if _may_race(code, space):
        _hand_over(code, host)
        host = _staged(code)
    for index, source in enumerate(sources):
        code.store(code.read(source, code.moved_as(source, type), may_be_wider=True), host, size * index)
    if _may_race(code, space):
        code.stop(Event.STORE, size * len(sources))


@instruction(rf"atom{_ATOMIC}\.(add|min|max)\.([su](?:32|64))")
@instruction(rf"atom{_ATOMIC}\.(and|or|xor|exch|cas)\.(b32|b64)")
@instruction(rf"atom{_ATOMIC}\.(inc|dec)\.(u32)")
def atomic(code, space, name, type, d, a, b, c=None):
    """One thread runs at a time, so a plain load and store are atomic."""
    expect((name == "cas") == (c is not None))
    host = locate(code, space, read_address(code, a, space), BITS[type] // 8, writes=True)
    old = code.load(type, host)
    code.store(_UPDATES[name](old, *(code.read(each, type) for each in (b, c) if each)), host)
    code.write(d, old)


@instruction(rf"red{_ATOMIC}\.(add|min|max)\.([su](?:32|64))")
@instruction(rf"red{_ATOMIC}\.(and|or|xor)\.(b32|b64)")
@instruction(rf"red{_ATOMIC}\.(inc|dec)\.(u32)")
def reduction(code, space, name, type, a, b):
    atomic(code, space, name, type, "_", a, b)


@instruction(r"cvta(\.to)?\.(global|const|shared|local|param)\.u64")
def convert_address(code, from_generic, space, d, a):
    window = WINDOWS.get(space, 0)
    code.write(d, code.read(a, "u64") + (-window if from_generic else window))


@instruction(r"prefetchu?(?:\.(global|local))?\.L[12](?:::evict_(?:last|normal))?")
def prefetch(code, space, a):
    """It is only a hint, and never faults."""
    read_address(code, a, space)


@instruction(rf"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?{_SCOPE}")
def fence(code):
    """Every write is visible at once here."""


@instruction(rf"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global{_PREFETCH_SIZE}")
def start_copy(code, cache, target, source, size, source_size=None):
    size = number(size)
    expect(size in ((4, 8, 16) if cache == "ca" else (16,)))
    if source_size and code.width(source_size) == 1:  # a predicate that says to ignore the source
        source_bytes = code.read(source_size, "pred").select(0, code.constant("u32", size))
    else:
        source_bytes = code.read(source_size or str(size), "u32")
    code.require(source_bytes <= size, Event.BAD_OPERAND)
    target, source = read_address(code, target, "shared"), read_address(code, source, "global")
    locate(code, "shared", target, size)
    code.require((source & size - 1).eq(0), Event.BAD_ACCESS, source)
    to_last = source_bytes.to("u64") - 1
    last = locate(code, "global", source + to_last, 1, unless=source_bytes.eq(0))
    _hand_over(code, code.pointer(last, -to_last))
    for index, value in enumerate([(target - SPACE_START).to("u32"), source_bytes.like(size), source_bytes]):
        code.set_thread_field("operands", value, index)
    code.stop(Event.COPY)


@instruction(r"cp\.async\.commit_group")
def commit_copies(code):
    code.stop(Event.COMMIT_COPIES)


@instruction(r"cp\.async\.wait_group")
def wait_for_groups(code, num_pending):
    expect(number(num_pending) in range(256))
    code.stop(Event.WAIT_FOR_COPIES, number(num_pending))


@instruction(r"cp\.async\.wait_all")
def wait_for_all(code):
    commit_copies(code)
    wait_for_groups(code, "0")
