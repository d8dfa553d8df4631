"""Each test fails if torch, or its pybind11, changes a private part that we use."""

import ctypes
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from zmqdist.private import torch as private  # noqa: E402
from zmqdist.private.pybind11 import StandIn  # noqa: E402
from zmqdist.torch_backend import backend, buffers, dispatch_mode, group, work  # noqa: E402

dist = torch.distributed


@pytest.fixture
def world():
    dist.init_process_group("zmqdist", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


class Recording(private.BottomMode):
    def __init__(self, log, label):
        super().__init__()
        self.log, self.label = log, label

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.log.append((self.label, private.schema_of(func).name))
        return func(*args, **kwargs or {})


class Ordinary(Recording):
    __enter__, __exit__ = TorchDispatchMode.__enter__, TorchDispatchMode.__exit__


# The dispatcher


@pytest.mark.parametrize(
    "watcher",
    [
        torch.autograd.profiler.profile,
        lambda: Recording([], "counted, but not flagged"),
        lambda: Ordinary([], "counted and flagged"),
    ],
)
def test_profilers_and_modes_are_noticed(watcher):
    with watcher():
        assert private.is_dispatcher_watched()
    assert not private.is_dispatcher_watched()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_tracer_is_noticed():
    seen = []

    def traced(x):
        seen.append((private.is_dispatcher_watched(), torch._C._is_tracing()))
        return x + 1

    torch.jit.trace(traced, torch.ones(1), check_trace=False)
    assert seen == [(True, True)]


def test_a_bottom_mode_sees_a_call_last_and_imports_no_compiler():
    log, tensor = [], torch.ones(1)
    with Ordinary(log, "outer"):
        with Recording(log, "bottom"):
            assert torch._C._len_torch_dispatch_stack() == 2
            tensor.neg()
        tensor.abs()
    assert log == [("outer", "aten::neg"), ("bottom", "aten::neg"), ("outer", "aten::abs")]
    assert not hasattr(Recording.__torch_dispatch__, "__wrapped__")


def test_the_fake_mode_and_tensors_that_dispatch_in_python_are_recognized():
    """A real `FakeTensorMode` imports the compiler, so tests/torch_backend has that one."""

    class Subclass(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    assert not private.is_faking() and not private.dispatches_in_python(torch.ones(1))
    assert private.dispatches_in_python(torch.Tensor._make_subclass(Subclass, torch.ones(1)))
    (mode := Ordinary([], "fake"))._mode_key = torch._C._TorchDispatchModeKey.FAKE
    with mode:
        assert private.is_faking()


@pytest.mark.skipif(backend.IS_NATIVE, reason="torch calls the backend itself")
def test_every_collective_operator_has_a_method():
    operators = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("c10d::")}
    assert operators - {"c10d::check_for_nan"} == set(dispatch_mode._METHODS)


# Process groups


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [
        (
            group.Group,
            dist.ProcessGroup,
            "_allgather_base _reduce_scatter_base _get_backend _get_backend_name _has_hooks "
            "_start_coalescing _end_coalescing _get_sequence_number_for_group",
        ),
        (work.TorchWork, dist.Work, "_source_rank"),
    ],
)
def test_the_underscored_methods_that_we_override_are_torchs(ours, theirs, names):
    assert [n for n in names.split() if n not in vars(ours) or not hasattr(theirs, n)] == []


def test_the_classes_that_torch_does_not_export():
    assert private.c10d_class("AllgatherOptions")().asyncOp is True
    options = private.c10d_class("Backend").Options("name", timedelta(seconds=7))
    assert options._timeout == timedelta(seconds=7)  # which `resolve_options` reads


def test_torch_finds_the_groups_device(world):
    assert world._device_types == [torch.device("cpu")]


def test_torchs_method_calls_neither_the_override_nor_its_older_name_again(world):
    log, output, input = [], torch.zeros(1), torch.ones(1)
    with Ordinary(log, "mode"):
        world._allgather_base(output, input).wait()
    assert output == 1 and log == [("mode", "c10d::_allgather_base_")]


def test_an_override_is_never_compiled():
    frames, offered = torch._C._dynamo.eval_frame, []

    def compiler(frame, *_):
        offered.append(frame.f_code.co_name)
        raise LookupError

    override = private.as_override(lambda: (lambda: 1)(), "override")
    before = frames.set_eval_frame(compiler)
    try:
        override()
        (lambda: 2)()
    except LookupError:
        pass
    finally:
        frames.set_eval_frame(before)
    assert offered == ["<lambda>"] and override() == 1


def test_every_group_passes_the_wrapper_and_can_report_another_backend(world, monkeypatch):
    c10d, made = dist.distributed_c10d, []
    monkeypatch.setattr(c10d, "_new_process_group_helper", c10d._new_process_group_helper)
    private.wrap_group_maker(lambda make: lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    subgroup = dist.new_group([0])
    assert [each for each, _ in made] == [subgroup]
    private.report_backend(*made[0], "cpu:gloo")
    assert dist.get_backend(subgroup) == dist.get_backend_config(subgroup) == "cpu:gloo"


def test_our_plugin_leaves_gloos_groups_their_name(monkeypatch):
    for other in list(dist.Backend._plugins.keys()):  # such as the compiler's "fake"
        monkeypatch.delitem(dist.Backend._plugins, other)
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert dist.group.WORLD.name() == "gloo"
    finally:
        dist.destroy_process_group()


# Futures and storages


def test_a_call_from_cpp_is_told_from_one_from_python():
    class Work(dist.Work):
        def wait(self, timeout=None):
            return private.is_called_from_cpp("wait")

    through_cpp, work = dist.Work.wait, Work()
    assert not (lambda: work.wait())()
    assert (lambda: through_cpp(work))()


def test_a_future_of_a_cpp_list_is_complete_and_gives_a_new_list_each_time():
    future = private.tensor_list_future([tensor := torch.ones(1)])
    assert future.done() and future.value()[0] is tensor and future.value() is not future.value()


def test_a_chained_future_can_fail_with_any_class():
    chained = (source := torch.futures.Future()).then(lambda _: 0)
    private.check_when_read(chained, lambda value: {}[value])
    source.set_result(None)
    with pytest.raises(KeyError):
        chained.wait()


def test_torchs_cpp_takes_a_stand_in_for_its_original():
    (future := torch.futures.Future()).set_result(3)
    stand_in = StandIn()
    stand_in._original = lambda: future
    assert torch.futures.wait_all([stand_in]) == [3]
    stand_in._original = lambda: None
    with pytest.raises(TypeError):
        torch.futures.wait_all([stand_in])


@pytest.mark.parametrize("is_shared", [False, True])
def test_tensors_and_storages_say_without_a_warning_whether_they_are_shared(is_shared):
    tensor = torch.ones(1).share_memory_() if is_shared else torch.ones(1)
    typed = tensor.__reduce_ex__(5)[1][0]
    assert type(typed) is torch.TypedStorage
    assert {*map(private.is_shared, (tensor, tensor.untyped_storage(), typed))} == {is_shared}


def test_what_the_c_core_knows_of_tensors():
    tensor = torch.ones(16)
    torch._C._increment_version((tensor,))
    assert tensor._version == 1
    _, _, data, deleter, context = (ctypes.c_void_p * 5).from_address(
        tensor.untyped_storage()._cdata
    )
    assert data == context == tensor.data_ptr() and deleter


# Autograd


def test_the_engine_gives_a_leafs_gradient_and_runs_the_hooks_that_are_listed():
    leaf = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    assert type(node) is private.ACCUMULATOR and node.variable is leaf
    assert not private.hooks_of(leaf)
    leaf.register_hook(torch.neg)
    ((key, hook),) = private.hooks_of(leaf).items()
    private.hooks_of(leaf)[key] = lambda gradient: hook(gradient) * 10
    arguments = (leaf * 2,), (torch.ones(1),), True, False, (leaf,)
    found = private.run_backward(*arguments, allow_unreachable=True, accumulate_grad=False)
    assert found == (-20,) and leaf.grad is None


def test_a_callback_runs_after_the_backward_pass_if_there_is_one():
    leaf, seen = torch.ones(1, requires_grad=True), []
    private.after_backward_pass(lambda: seen.append("outside"))
    leaf.register_hook(lambda _: private.after_backward_pass(lambda: seen.append(leaf.grad)))
    (leaf * 2).backward()
    assert seen == [2]


@pytest.mark.parametrize("as_views", [False, True])
def test_ddps_own_calls_are_known_and_so_are_gradients_in_its_buckets(world, monkeypatch, as_views):
    layer, found = torch.nn.Linear(2, 2, bias=False), []
    ddp = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=as_views)
    monkeypatch.setattr(world.backend._buffers, "fewest", 0)
    monkeypatch.setattr(buffers.Buffers, "_move", lambda _, bucket, leaf: found.append(leaf))
    layer.weight.register_post_accumulate_grad_hook(
        lambda leaf: dist.all_reduce(leaf.grad, async_op=True).wait() and None
    )
    ddp(torch.ones(2)).sum().backward()
    assert [id(leaf) for leaf in found] == [id(layer.weight)]
    assert private.is_view(layer.weight.grad) == as_views


def test_a_static_graphs_first_averaging_can_be_taken_over(world):
    calls = []

    def hook(_, bucket):
        calls.append(bucket.index())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), static_graph=True)
    ddp.register_comm_hook(None, hook)
    output = ddp(torch.ones(1))
    assert type(output.grad_fn) is private.DDP_OUTPUT
    module, average = private.take_over_ddp(output.grad_fn)
    assert module is ddp and private.take_over_ddp(output.grad_fn) == (ddp, None)
    output.backward()
    assert calls == []
    average()
    assert calls == [0]
