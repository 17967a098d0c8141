"""spmd_types' transitions on real Gloo ranks, against what the job asks for and what the profiler sees."""

import enum
import gc
import weakref

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
from spmd_types import I, P, R, S, V
from spmd_types.checker import typecheck
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import commtrace
from commtrace.cli import main
from commtrace.debug import DebugMode
from tests.capture.helpers import named, profiler_events
from tests.causes.support import line, rows_of, tally, world_mesh
from tests.support.perfetto import imported
from tests.support.ranks import command

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

# A function and its options, for a [2, 6] tensor on each of two ranks. Then the row of forward and that of
# backward: the transition, the whole tensor's shape, and the collective. Gradients have the dual types.
TRANSITIONS = [
    ("redistribute", {"src": S(0), "dst": R}, "S(0) R 4x6 all_gather", "P S(0) 4x6 reduce_scatter"),
    ("redistribute", {"src": S(-1), "dst": I}, "S(1) I 2x12 all_gather", "I S(1) 2x12"),
    ("redistribute", {"src": P, "dst": S(1)}, "P S(1) 2x6 reduce_scatter", "S(1) R 2x6 all_gather"),
    ("redistribute", {"src": P, "dst": I}, "P I 2x6 all_reduce", "I R 2x6"),
    ("redistribute", {"src": I, "dst": R}, "I R 2x6", "P I 2x6 all_reduce"),
    ("redistribute", {"src": S(0), "dst": S(1)}, "S(0) S(1) 4x6 all_to_all", "S(1) S(0) 4x6 all_to_all"),
    ("all_reduce", {"dst": R}, "P R 2x6 all_reduce", "P R 2x6 all_reduce"),
    ("all_reduce", {"dst": R, "inplace": True}, "P R 2x6 all_reduce", "P R 2x6 all_reduce"),
    ("all_reduce", {"dst": R, "async_op": True}, "P R 2x6 all_reduce", "P R 2x6 all_reduce"),
    ("all_gather", {"dst": R}, "V R 2x6 all_gather", "P V 2x2x6 reduce_scatter"),
    ("reduce_scatter", {}, "P V 2x6 reduce_scatter", "V R 6 all_gather"),
    ("all_to_all", {}, "V V 2x6 all_to_all", "V V 2x6 all_to_all"),
    ("unshard", {"src": S(1), "dst": R}, "S(1) R 2x12 all_gather", "P S(1) 2x12 reduce_scatter"),
    ("shard", {"src": I, "dst": S(1)}, "I S(1) 2x6", "S(1) I 2x6 all_gather"),
    ("convert", {"src": R, "dst": S(0)}, "R S(0) 2x6", "S(0) P 2x6"),
    ("reinterpret", {"src": V, "dst": P}, "V P 2x6", "R V 2x6"),
    ("invariant_to_replicate", {}, None, "P I 2x6 all_reduce"),
]


def described(run):
    """Each redistribution as in TRANSITIONS, with its row."""
    for row in run.redistributions.to_dicts():
        shape = "?" if row["shape"] is None else "x".join(map(str, row["shape"]))
        ops = run.collectives.filter(redistribution_id=row["id"])["op"]
        yield " ".join([row["src"][1:-1], row["dst"][1:-1], shape, *ops]), row


def transition(name, options, group):
    x = torch.arange(12.0).view(2, 6).add(dist.get_rank()).requires_grad_()
    y = getattr(spmd, name)(x.clone(), group, **options)  # asks
    y.square().sum().backward()
    return y.tolist(), x.grad.tolist()


def trace_transition(name, options):
    mesh = world_mesh("tp")
    untraced = transition(name, options, mesh.get_group())
    with commtrace.trace() as tracer, torch.profiler.profile() as profile:
        assert transition(name, options, mesh.get_group()) == untraced
    events = profiler_events(profile)
    spans = [event["name"] for event in named(events, "redistribute ")]
    return (
        list(described(tracer.run)),
        rows_of(tracer.run),
        [event["name"] for event in named(events, "c10d::")],
        spans,
    )


def needs_all_to_all_of_lists():
    if torch.__version__ < "2.12":
        pytest.skip("Gloo has no all_to_all of lists")


@pytest.mark.parametrize(("name", "options", "forward", "backward"), TRANSITIONS, ids=str)
def test_a_transition_has_one_row_forward_and_one_backward(two_ranks, name, options, forward, backward):
    if "all_to_all" in (forward or ""):
        needs_all_to_all_of_lists()
    expected = [(text, phase) for text, phase in ((forward, "other"), (backward, "backward")) if text]
    for moves, calls, operators, spans in two_ranks.run(trace_transition, name, options):
        assert [(text, row["phase"]) for text, row in moves] == expected
        rows = [row for _, row in moves]
        assert set(tally(rows, "source", "cause", "kind", "dtype", "status")) == {
            (line(transition, "asks"), "redistribution", "explicit", "float32", "done")
        }
        assert spans == [f"redistribute {row['src']} -> {row['dst']}" for row in rows]
        assert [call["operator"] for call in calls] == operators
        assert all(call["source"] == line(transition, "asks") and call["src"] for call in calls)


def odd_sizes_and_dtypes():
    world = dist.group.WORLD
    with commtrace.trace() as tracer:
        spmd.reduce_scatter(x=torch.ones(4, 3), axis=world, dst=S(0), op_dtype=torch.float64)
        spmd.all_to_all(torch.ones(4, 3), world, src=S(0), dst=S(0), input_split_sizes=[2, 2])
        spmd.all_gather(torch.tensor(1), world, dst=I)
    return [(text, row["dtype"]) for text, row in described(tracer.run)]


def test_the_shape_is_the_whole_tensors_and_the_dtype_the_one_that_moves(two_ranks):
    needs_all_to_all_of_lists()
    expected = [
        ("P S(0) 4x3 reduce_scatter", "float64"),
        ("S(0) S(0) ? all_to_all", "float32"),
        ("V I  all_gather", "int64"),
    ]
    assert two_ranks.run(odd_sizes_and_dtypes) == [expected] * 2


def test_uneven_shards_add_up(fake_world):
    with commtrace.trace() as tracer:
        spmd.all_gather(torch.ones(1, 3), dist.group.WORLD, src=S(0), dst=R, split_sizes=list(range(1, 9)))
    assert [text for text, _ in described(tracer.run)] == ["S(0) R 36x3 all_gather"]


class Axis(str, enum.Enum):
    TP = "tp"


def test_an_axis_is_named_however_it_is_given(fake_world):
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    tp = mesh.get_group("tp")
    with commtrace.trace() as tracer:
        with spmd.set_current_mesh(mesh):
            axes = [
                "dp",
                "tp",
                Axis.TP,
                spmd.MeshAxis.of(tp),
                tp,
                dist.new_group([0, 4]),
                dist.new_group([0, 1]),
            ]
            results = [spmd.all_reduce(torch.ones(2, requires_grad=True), axis, dst=R) for axis in axes]
        for result in results:
            result.backward(torch.ones(2))
    assert tracer.run.redistributions["mesh"].to_list() == ["dp=2", *["tp=4"] * 4, "2 (stride 4)", "2"] * 2
    assert tracer.run.collectives["mesh_dim"].to_list() == ["dp", *["tp"] * 4, None, None] * 2


def test_one_name_follows_the_current_mesh(fake_world):
    meshes = [init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")) for shape in ((2, 4), (4, 2))]
    with commtrace.trace() as tracer:
        for mesh in meshes * 2:
            with spmd.set_current_mesh(mesh):
                for _ in range(2):
                    spmd.all_gather(torch.ones(1), "tp", src=S(0), dst=R)
        with pytest.raises(RuntimeError, match="mesh"):
            spmd.all_gather(torch.ones(1), "tp", src=S(0), dst=R)
    expected = [("tp=4", [4]), ("tp=4", [4]), ("tp=2", [2]), ("tp=2", [2])] * 2
    assert tracer.run.redistributions.select("mesh", "shape").rows() == expected


def test_a_trace_does_not_keep_an_axis_alive(fake_world):
    group = dist.new_group([0, 1])
    weak = weakref.ref(group)
    with commtrace.trace() as tracer:
        spmd.convert(torch.ones(1), group, src=I, dst=R)
        dist.destroy_process_group(group)
        del group
        gc.collect()
        assert weak() is None
    assert tracer.run.redistributions["mesh"].to_list() == ["2"]


def test_the_current_mesh_names_a_group_that_two_meshes_share(fake_world):
    _other, mesh = world_mesh("dp"), world_mesh("tp")
    with commtrace.trace() as tracer:
        with spmd.set_current_mesh(mesh):
            result = spmd.all_reduce(torch.ones(2, requires_grad=True), mesh.get_group(), dst=R)
        result.backward(torch.ones(2))
    assert tracer.run.collectives.select("phase", "mesh_dim").rows() == [("other", "tp"), ("backward", "tp")]


@pytest.mark.parametrize(
    ("axis", "options", "statuses"),
    [
        (None, {"src": R, "dst": R}, ["failed"]),
        (None, {"src": S(2), "dst": R}, []),
        (None, {"src": S(1 << 70), "dst": R}, []),
        (None, {"src": "V", "dst": R}, []),
        (None, {"src": V}, []),
        (None, {"src": S(0), "dst": R, "split_sizes": 5}, ["failed"]),
        ("absent", {"dst": R}, []),
        ([], {"dst": R}, []),
    ],
)
def test_a_bad_call_raises_what_it_would_untraced(fake_world, capfd, axis, options, statuses):
    def error():
        with pytest.raises(Exception) as raised, spmd.set_current_mesh(mesh):
            spmd.all_gather(torch.ones(2), mesh.get_group() if axis is None else axis, **options)
        return raised.type, str(raised.value)

    mesh = world_mesh("tp")
    untraced = error()
    with commtrace.trace() as tracer:
        assert error() == untraced
        spmd.all_reduce(torch.ones(2), mesh.get_group(), dst=R)
    assert tracer.run.redistributions["status"].to_list() == [*statuses, "done"]
    assert "commtrace" not in capfd.readouterr().err


class Gathers(nn.Module):
    def forward(self, x):
        return spmd.redistribute(x, dist.group.WORLD, src=S(0), dst=R).sin()  # gathers


def test_a_recomputed_transition_keeps_its_module_and_line(fake_world):
    model = nn.Sequential(Gathers())
    with commtrace.trace() as tracer:
        checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    place = "0", line(Gathers, "gathers")
    assert tracer.run.redistributions.select("phase", "src", "module", "source").rows() == [
        ("forward", "[S(0)]", *place),
        ("recompute", "[S(0)]", *place),
        ("backward", "[P]", *place),
    ]


def test_the_type_checker_adds_no_row_and_moves_no_line(fake_world):
    mesh = world_mesh("tp")
    x = torch.ones(2)
    with commtrace.trace() as tracer, spmd.set_current_mesh(mesh), typecheck():
        spmd.assert_type(x, {mesh.get_group(): V})
        Gathers()(x)
    assert tally(rows_of(tracer.run), "cause", "src", "dst", "source") == {
        ("redistribution", "[S(0)]", "[R]", line(Gathers, "gathers")): 1
    }
    assert tracer.run.redistributions.height == 1


def test_a_direct_call_in_a_local_region_is_the_users(fake_world):
    def region(x):
        dist.all_reduce(x)
        return x

    with commtrace.trace() as tracer:
        spmd.local_map(in_types=({},), out_types={})(region)(torch.ones(2))
    assert tracer.run.collectives.select("cause", "redistribution_id").rows() == [("user", None)]


def test_fake_tensors_make_no_row(fake_world):
    with commtrace.trace() as tracer, torch._subclasses.FakeTensorMode():
        assert Gathers()(torch.ones(2)).shape == (16,)
    assert tracer.run.redistributions.is_empty()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = S(-1)

    def forward(self, x):
        whole = spmd.redistribute(x, dist.group.WORLD, src=S(0), dst=R).sin()  # enters
        return spmd.reduce_scatter(whole, "tp", dst=self.kept, op_dtype=torch.float64)  # leaves


def compiled_step(backend, training, cache_tag):
    """Traced and then untraced. spmd_types breaks the graph at a tensor that has a grad_fn."""

    def step():
        torch.compiler.reset()
        counters.clear()
        model = nn.Sequential(torch.compile(Block(), backend=backend))
        x = torch.full((2, 4), 1.0 + dist.get_rank(), requires_grad=training)
        with spmd.set_current_mesh(mesh), torch.compiler.config.patch(cache_key_tag=cache_tag):
            y = model(x)
            if training:
                y.sum().backward()
        return y.tolist(), training and x.grad.tolist(), dict(counters["frames"]), dict(counters["stats"])

    mesh = world_mesh("tp")
    # Dynamo compiles differently on a thread that has never called spmd_types.
    spmd.convert(torch.ones(1), mesh.get_group(), src=R, dst=R)
    with commtrace.trace() as tracer:
        traced = step()
    assert traced == step()
    return rows_of(tracer.run), tracer.run.redistributions.select("mesh", "dtype").rows()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_transitions_are_explained_and_compile_as_untraced(two_ranks, cache_tag, backend, training):
    enters, leaves = line(Block, "enters"), line(Block, "leaves")
    expected = [
        ("forward", "all_gather", "[S(0)]", "[R]", enters),
        ("forward", "reduce_scatter", "[P]", "[S(1)]", leaves),
        ("backward", "all_gather", "[S(1)]", "[R]", leaves),
        ("backward", "reduce_scatter", "[P]", "[S(0)]", enters),
    ][: 4 if training else 2]
    for rows, moves in two_ranks.run(compiled_step, backend, training, cache_tag):
        assert list(tally(rows, "phase", "op", "src", "dst", "source").elements()) == expected
        assert [(row["module"], row["shape"]) for row in rows] == [("0", [4, 4])] * len(expected)
        assert moves[:2] == [("tp=2", "float32"), ("tp=2", "float64")]
        assert len(moves) == len(expected)


def test_a_transition_of_symbolic_sizes_has_no_shape_and_adds_no_guard(fake_world):
    torch.compiler.reset()
    gathers = torch.compile(Gathers(), backend="aot_eager", dynamic=True, fullgraph=True)
    with commtrace.trace() as tracer:
        spmd.convert(torch.ones(1), dist.group.WORLD, src=R, dst=R)
        gathers(torch.ones(2))
        with torch.compiler.set_stance("fail_on_recompile"):
            gathers(torch.ones(3))
    assert tally(rows_of(tracer.run), "src", "dst", "shape") == {("[S(0)]", "[R]", None): 2}


def test_a_broken_budget_names_the_transition(fake_world):
    with pytest.raises(AssertionError) as raised, commtrace.expect(all_gather=0, implicit=0):
        Gathers()(torch.ones(2))
    assert "[S(0)] -> [R]" in str(raised.value)
    assert line(Gathers, "gathers").rpartition("/")[2] in str(raised.value)


def test_debug_mode_shows_the_collective_inside_its_transition(fake_world):
    x = torch.ones(2, requires_grad=True)
    with DebugMode() as mode:
        Gathers()(x).sum().backward()
    moves = [call for call in mode.operators if call.kind == "redistribution"]
    assert [(call.name, call.arguments, call.redistribution_id) for call in moves] == [
        ("redistribute", "[S(0)] -> [R]", 0),
        ("redistribute", "[P] -> [S(0)]", 1),
    ]
    issued = [[tag.op for child in call.children for tag in child.collectives] for call in moves]
    assert issued == [["all_gather"], ["reduce_scatter"]]
    assert "  redistribute([S(0)] -> [R])\n    _c10d_functional::all_gather_into" in mode.debug_string()


def test_perfetto_shows_the_transition(fake_world, tmp_path):
    with commtrace.trace(tmp_path / "run"):
        Gathers()(torch.ones(2, requires_grad=True)).sum().backward()
    assert main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "run.pftrace")]) == 0
    slices = imported(tmp_path / "run.pftrace")[0]
    moves = [piece for piece in slices if piece["category"] == "redistribution"]
    assert [(piece["name"], piece["args"]["source"]) for piece in moves] == [
        (name, line(Gathers, "gathers")) for name in ("[S(0)] -> [R]", "[P] -> [S(0)]")
    ]


def test_tracing_does_not_import_it_and_follows_a_later_import():
    script = """if True:
        import sys, torch, commtrace, torch.distributed as dist
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        with commtrace.trace() as tracer:
            dist.barrier()
            assert "spmd_types" not in sys.modules
            import spmd_types as spmd
            spmd.all_gather(torch.ones(2), dist.group.WORLD, dst=spmd.I)
        print(tracer.run.redistributions.select("src", "dst", "source").rows())
    """
    job = command("-c", script)
    assert job.stdout.endswith("[('[V]', '[I]', '<string>:8')]\n"), job.stderr


def test_a_frameworks_plumbing_is_passed_over_for_the_line_that_calls_the_module(tmp_path):
    # A stand-in with torchtitan's layout. Its folder joins the path only after tracing has begun.
    plumbing = tmp_path / "torchtitan/models/common/linear"
    plumbing.mkdir(parents=True)
    (tmp_path / "torchtitan/__init__.py").touch()
    (plumbing / "__init__.py").write_text(
        """if True:
        import spmd_types as spmd, torch
        class Gathers(torch.nn.Module):
            def forward(self, x):
                return spmd.all_gather(x, torch.distributed.group.WORLD, src=spmd.S(0), dst=spmd.R)
        """
    )
    script = """if True:
        import sys, torch, commtrace, torch.distributed as dist
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        with commtrace.trace() as tracer:
            sys.path.insert(0, sys.argv[1])
            from torchtitan.models.common.linear import Gathers
            result = torch.nn.Sequential(Gathers())(torch.ones(2, requires_grad=True))
            result.sum().backward()
        print(tracer.run.collectives.select("phase", "module", "source").rows())
    """
    job = command("-c", script, tmp_path)
    assert job.stdout.endswith("[('forward', '0', '<string>:7'), ('backward', '0', '<string>:7')]\n"), (
        job.stderr
    )
