from collections.abc import Callable, Sequence

def isas() -> list[str]: ...
def sum(isa: int, threads: int, address: int, count: int, /) -> float: ...

class TeamCounts:
    barriers: int
    loops: int
    tasks: int
    atomics: int

def team_counts() -> TeamCounts: ...
def use_cores(cores: Sequence[Sequence[int]]) -> None: ...
def openmp_cpus() -> list[int]: ...
def chase(address: int, hops: int, /) -> int: ...
def formats() -> list[str]: ...
def fill_codebook(name: str, values: int, count: int, /) -> None: ...
def widen(
    isa: int, threads: int, format: int, source: int, target: int, rows: int, length: int, /
) -> None: ...

class Matmul:
    def __init__(
        self,
        isa: int,
        threads: int,
        x: int,
        bias: int,
        out: int,
        tokens: int,
        inputs: int,
        outputs: int,
        x_format: int,
        weight_format: int,
        out_format: int,
        transposed: bool,
        rounds: bool,
        /,
    ) -> None: ...
    def multiply(self, blocks: Sequence[tuple[int, int, int]], /) -> None: ...

class Gate:
    def __init__(
        self, has_up: bool, interleaved: bool, relu_power: int, /, *numbers: float
    ) -> None: ...

class ExpertShape:
    def __init__(
        self,
        hidden: int,
        width: int,
        up_format: int,
        down_format: int,
        bias_format: int,
        up_transposed: bool,
        down_transposed: bool,
        gate: Gate,
        rounds: bool,
        rotated_block: int,
        signs: Sequence[float],
        gate_format: int,
        /,
    ) -> None: ...

class Expert:
    def __init__(
        self,
        index: int,
        up: Sequence[tuple[int, int, int]],
        down: Sequence[tuple[int, int, int]],
        up_bias: int,
        down_bias: int,
        gate: Sequence[tuple[int, int, int]],
        /,
    ) -> None: ...

_Factors = tuple[tuple[int, int, int], tuple[int, int, int], int, int, float]

class Lora:
    def __init__(self, inputs: int, outputs: int, factors: Sequence[_Factors], /) -> None: ...

_ExpertsLora = tuple[Lora, Lora, int] | None

def run_experts(
    isa: int,
    threads: int,
    shape: ExpertShape,
    routing: _Routing,
    experts: Sequence[Expert],
    /,
) -> None: ...

_Routing = tuple[int, int, int, int, int, int, int]
_TrainedLora = tuple[int, float, tuple[int, int, bool], tuple[int, int, bool]]

class Training:
    def __init__(
        self,
        products: int,
        products_format: int,
        wide_x: int,
        up: _TrainedLora,
        down: _TrainedLora,
        gradient: int,
        wide_gradient: int,
        for_weights: int,
        /,
    ) -> None: ...

def train_expert(
    isa: int,
    threads: int,
    shape: ExpertShape,
    routing: _Routing,
    training: Training,
    expert: Expert,
    read: Callable[[int, Matmul], None],
    gate: Callable[[int, int, int, bool], None] | None,
    /,
) -> None: ...
def clear_rows(table: int, count: int, length: int, /) -> None: ...

class CachedLayer:
    def __init__(self, first: int, count: int, is_decoding: bool, /) -> None: ...

class CachedExpert:
    def __init__(self, located: Expert, shape: int, /, *sizes_and_requests: int) -> None: ...

class ExpertCounts:
    uses: int
    in_vram: int
    in_ram: int
    bytes_used: int
    bytes_missed: int
    prefetches: int
    right_prefetches: int
    kernel_bytes: int
    kernel_seconds: float
    host_seconds: float
    chore_seconds: float

class Mechanisms:
    most_depth: int
    withdraws: bool
    overlaps: bool
    starts_early: bool
    prompt_stall: float

class Odds:
    least_chance: float
    most_chance: float

class ExpertCache:
    depth: int
    slot_count: int
    ready_length: int
    ready_size: int
    counts: ExpertCounts
    mechanisms: Mechanisms
    odds: Odds
    def __init__(
        self,
        fetcher: Fetcher,
        memory: int,
        slot_offsets: Sequence[int],
        window: int,
        usage: tuple[int, ...],
        layers: Sequence[CachedLayer],
        experts: Sequence[CachedExpert],
        request_offsets: Sequence[int],
        shapes: Sequence[ExpertShape],
        /,
    ) -> None: ...
    def note(
        self, layer: int, chosen: int, tokens: int, top_k: int, sweep: int = 0, /
    ) -> list[int]: ...
    def count(self, needed: Sequence[int], is_on_gpu: bool, /) -> None: ...
    def request(self, needed: Sequence[int], /) -> None: ...
    def predict(self, depth: int, layer: int, indices: Sequence[int], /) -> None: ...
    def next(self) -> list[int]: ...
    def compute(
        self,
        isa: int,
        threads: int,
        routing: _Routing,
        lora: _ExpertsLora,
        numbers: Sequence[int],
        /,
    ) -> None: ...
    def run(self, isa: int, threads: int, routing: _Routing, lora: _ExpertsLora, /) -> None: ...
    def train(
        self,
        isa: int,
        threads: int,
        routing: _Routing,
        training: Training,
        numbers: Sequence[int] | None,
        /,
    ) -> None: ...
    def resize(self, count: int, /) -> None: ...
    def load(self, number: int, slot: int, /) -> None: ...
    def wait_for(self, number: int, /) -> None: ...
    def recover(self) -> None: ...
    def owner(self, slot: int, /) -> int | None: ...
    def slot_of(self, number: int, /) -> int | None: ...

_View = tuple[int, int, Sequence[int], Sequence[int]]

class Attention:
    def __init__(
        self,
        views: Sequence[_View],
        is_additive: bool,
        is_causal: bool,
        scale: float,
        softcap: float,
        lead: int,
        window: int,
        /,
    ) -> None: ...
    def run(self, isa: int, threads: int, /) -> None: ...
    def run_sequences(
        self, isa: int, threads: int, sequences: Sequence[tuple[int, int, int, int]], /
    ) -> None: ...

def select_keys(
    isa: int, threads: int, views: Sequence[_View], /, *counts_and_rule: int
) -> None: ...
def extend_group(isa: int, views: Sequence[_View], counts: int, tokens: int, /) -> None: ...

MOST_TAPS: int
CHUNK_TOKENS: int

class RecurrentCall:
    def __init__(
        self,
        kind: int,
        inputs: Sequence[_View],
        state: _View,
        out: _View,
        settings: Sequence[float],
        /,
    ) -> None: ...
    def run(self, isa: int, threads: int, /) -> None: ...
    def reverse(
        self, isa: int, threads: int, inputs: Sequence[_View], state: _View, partial: _View, /
    ) -> None: ...

class Factor:
    def __init__(self, *as_for_a_matmul_and_blocks: object) -> None: ...

class Program:
    def __init__(self, isa: int, length: int, /) -> None: ...
    def run(self, first: int, threads: int, most_seconds: float, /) -> int: ...
    def has_step(self, place: int, /) -> bool: ...
    def take_seconds(self) -> list[float]: ...
    def clear(self, place: int, /) -> None: ...
    def map(self, place: int, function: int, views: Sequence[_View], base: int, /) -> None: ...
    def along(self, place: int, kind: int, views: Sequence[_View], /) -> None: ...
    def matmuls(
        self, place: int, factors: Sequence[Factor], ring: WeightRing | None, /
    ) -> None: ...
    def packed_append(
        self, place: int, views: Sequence[_View], is_values: bool, stretches: int, caches: int, /
    ) -> None: ...
    def packed_attention(
        self, place: int, attention: Attention, window: int, stretches: int, caches: int, /
    ) -> None: ...
    def packed_recurrent(
        self,
        place: int,
        call: RecurrentCall,
        by_token: int,
        spare: int,
        state_bytes: int,
        stretches: int,
        states: int,
        /,
    ) -> None: ...
    def packed_count(
        self, place: int, counter: _View, amount: int, stretches: int, states: int, /
    ) -> None: ...
    def neurons(
        self,
        place: int,
        neurons: Neurons,
        views: Sequence[_View],
        parts: Sequence[tuple[Sequence[tuple[int, int, int]], Sequence[int]]],
        ring: WeightRing | None,
        /,
    ) -> None: ...
    def by_head(
        self, place: int, factor: Factor, heads: int, head_rows: int, first_row: int, /
    ) -> None: ...
    def look_up(
        self,
        place: int,
        views: Sequence[_View],
        format: int,
        blocks: Sequence[tuple[int, int, int]],
        /,
    ) -> None: ...
    def experts(
        self,
        place: int,
        cache: ExpertCache,
        layer: int,
        views: Sequence[_View],
        lookaheads: Sequence[tuple[Program, int, int, int]],
        lora: _ExpertsLora,
        /,
    ) -> None: ...
    def lora(self, place: int, sums: Sequence[tuple[Lora, int, Sequence[_View]]], /) -> None: ...
    def extend_group(self, place: int, views: Sequence[_View], entry: int, /) -> None: ...
    def select_keys(
        self,
        place: int,
        views: Sequence[_View],
        entry: int,
        budget: int,
        group_size: int,
        has_tail: bool,
        /,
    ) -> None: ...
    def recurrent(self, place: int, call: RecurrentCall, /) -> None: ...
    def attention(
        self, place: int, attention: Attention, cache: int, mask: int, window: int, /
    ) -> None: ...

class Mailbox:
    def __init__(self, isa: int, posted: int, answered: int, /) -> None: ...
    def serve(
        self, base: int, threads: int, launch: Callable[[], None], poll: Callable[[], None], /
    ) -> float: ...
    def look_up(
        self,
        place: int,
        views: Sequence[_View],
        format: int,
        blocks: Sequence[tuple[int, int, int]],
        /,
    ) -> None: ...
    def experts(
        self,
        place: int,
        cache: ExpertCache,
        layer: int,
        first: int,
        is_in_vram: int,
        routing: tuple[int, int, int, int, int, int, int],
        hidden: int,
        out: int,
        predictions: Sequence[tuple[int, int, int]],
        /,
    ) -> None: ...

class AdamStep:
    def __init__(self, *numbers: float) -> None: ...

def adamw(threads: int, step: AdamStep, /, *addresses_and_count: int) -> None: ...
def add_signs(
    threads: int, key: int, first: int, factor: float, distance: float, /, *addresses_and_count: int
) -> None: ...
def sum_of_squares(threads: int, values: int, count: int, /) -> float: ...

class ReadQueue:
    def __init__(self, threads: int, piece: int, window: int, /) -> None: ...
    def submit(
        self, reads: Sequence[tuple[int, int, int, int, int]], priority: int, writes: bool, /
    ) -> int: ...
    def promote(self, ticket: int, /) -> None: ...
    def wait(self, ticket: int, seconds: float, /) -> int | None: ...
    def withdraw(self, ticket: int, /) -> bool: ...
    def cancel(self, ticket: int, /) -> None: ...
    def cancel_all(self) -> None: ...
    def stop(self) -> None: ...
    def bytes_read(self) -> int: ...
    def bytes_written(self) -> int: ...
    def is_over(self, ticket: int, /) -> bool: ...
    def busy_seconds(self) -> float: ...
    def take_turns(self, goes_on: bool, /) -> list[tuple[float, float, int, bool]]: ...

class FileCopy:
    def __init__(self, descriptor: int, drive: int, /) -> None: ...

class Fetcher:
    stall_seconds: float
    def __init__(
        self,
        queue: ReadQueue,
        files: Sequence[Sequence[FileCopy]],
        needs_host: Sequence[bool],
        drive_rates: Sequence[float],
        ranges: Sequence[int],
        firsts: Sequence[int],
        conclude: Callable[[int, int, int], None],
        check: Callable[[], None],
        /,
    ) -> None: ...
    def take_waits(self, goes_on: bool, /) -> list[tuple[float, float]]: ...

class WeightRing:
    def __init__(
        self, fetcher: Fetcher, sizes: Sequence[int], memory: int, capacity: int, /
    ) -> None: ...
    def stop(self) -> None: ...

class Neurons:
    def __init__(
        self,
        hidden: int,
        width: int,
        gate: Gate,
        matrices: Sequence[tuple[int, bool, int]],
        gate_limits: int,
        limits: int,
        rounds: bool,
        counts: int,
        /,
    ) -> None: ...

class SparseBlock:
    def __init__(
        self,
        isa: int,
        threads: int,
        neurons: Neurons,
        x: int,
        out: int,
        format: int,
    ) -> None: ...
    def multiply(self, part: int, blocks: Sequence[tuple[int, int, int]], /) -> None: ...
    def finish(self) -> None: ...
