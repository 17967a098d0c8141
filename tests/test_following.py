"""`commtrace run` traces every rank that a job starts, and no other process."""

import sys

import pytest

import commtrace
from commtrace.tables.reader import read
from tests.support.ranks import command, free_port

# Each test adds its own way to start `work`.
JOB = """
import atexit, os, subprocess, sys
import torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.distributed import init_process_group

def join(rank, size=2, port=0):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ[f"PORT{port}"])
    init_process_group("gloo", rank=rank, world_size=size)

def work(rank):
    join(rank)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()
"""


def run(folder, script, *options, **env):
    (folder / "job.py").write_text(JOB + script)
    ports = {f"PORT{number}": str(free_port()) for number in range(2)}
    return command("-m", "commtrace", "run", "-o", "out", *options, "job.py", cwd=folder, **ports, **env)


def assert_whole(folder, result, calls=3, journals=2):
    assert result.returncode == 0, result.stderr
    said = [line for line in result.stderr.splitlines() if line.startswith("commtrace:")]
    assert said == ["commtrace: next, run: commtrace report out"]
    traced = commtrace.load(folder / "out")
    assert traced.notes == ()
    assert traced.collectives["rank"].to_list() == [0] * calls + [1] * calls
    assert traced.collectives["match_id"].n_unique() == calls
    assert all(source.startswith(f"{folder}/job.py:") for source in traced.collectives["source"].drop_nulls())
    assert len(list((folder / "out").iterdir())) == journals


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_workers_are_traced_with_each_start_method(tmp_path, method):
    script = f"if __name__ == '__main__': mp.start_processes(work, nprocs=2, start_method={method!r})"
    assert_whole(tmp_path, run(tmp_path, script))


def test_a_script_that_launches_itself_again_is_one_run_with_its_copy(tmp_path):
    script = """
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["PORT0"])
if sys.argv[1:]:
    atexit.register(dist.barrier)
    join(1)
else:
    os.chdir("/")
    copy = subprocess.Popen([sys.executable, __file__, "again"])
    join(0)
    dist.barrier()
    copy.wait()
"""
    assert_whole(tmp_path, run(tmp_path, script), calls=1)


def test_a_job_that_replaces_pythonpath_is_still_followed(tmp_path):
    script = """
class Result: pass
if __name__ == "__main__" and sys.argv[1:]:
    assert sys.path[1] == "/given"
    work(1)
elif __name__ == "__main__":
    copy = subprocess.Popen([sys.executable, __file__, "again"], env={**os.environ, "PYTHONPATH": "/given"})
    os.environ["PYTHONPATH"] = "/set"
    mp.spawn(work)
    assert (copy.wait(), os.environ["PYTHONPATH"]) == (0, "/set")
    # What a spawned worker sends back names its classes like this.
    assert sys.modules["__mp_main__"].Result is Result
"""
    assert_whole(tmp_path, run(tmp_path, script))


def test_the_options_apply_to_children(tmp_path):
    script = """
def add(rank):
    import torch.distributed.tensor as dtensor
    join(rank, size=1)
    dtensor.ones(2, device_mesh=dtensor.init_device_mesh("cpu", (1,))) + 1
    for _ in range(1000):
        dist.barrier()
if __name__ == "__main__":
    mp.spawn(add)
"""
    result = run(tmp_path, script, "--log-dispatch", "--max-size=64KiB")
    assert result.stderr.count("dispatch enter: op=aten.add") == 1
    assert read(tmp_path / "out").ranks["dropped_collectives"].item() > 0


@pytest.mark.parametrize("mapped", ["1", "0"])
def test_ranks_that_end_by_os_exit_lose_nothing(tmp_path, mapped):
    script = """
for rank in range(2):
    if os.fork() == 0:
        work(rank)
        os._exit(3 * rank)
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)))
"""
    assert run(tmp_path, script, COMMTRACE_MMAP=mapped).stdout == "[0, 3]\n"
    tables = read(tmp_path / "out")
    assert tables.collectives["status"].to_list() == ["done"] * 6
    assert tables.ranks["state"].to_list() == ["closed", "open"]


def test_a_launcher_with_a_rank_in_its_environment_is_no_rank(tmp_path):
    script = "mp.start_processes(work, nprocs=2, start_method='fork')"
    assert_whole(tmp_path, run(tmp_path, script, RANK="0", WORLD_SIZE="2"))


def test_children_that_join_no_group_load_nothing_and_leave_nothing(tmp_path):
    script = """
def loaded(_):
    return "commtrace._native" in sys.modules, "commtrace.capture.recording" in sys.modules

def load_data(rank):
    join(rank)
    for batch in torch.utils.data.DataLoader(torch.ones(3), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(batch)

if __name__ == "__main__":
    mp.start_processes(load_data, nprocs=2, start_method="fork")
    with mp.get_context("spawn").Pool(1) as pool:
        print(*pool.map(loaded, [0]))
"""
    result = run(tmp_path, script)
    assert_whole(tmp_path, result)
    assert result.stdout == "(False, False)\n"


def test_a_worker_that_traces_itself_is_one_run_with_each_call_once(tmp_path):
    script = """
import commtrace
def trace_too(rank):
    with commtrace.trace("out"):
        join(rank)
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    with commtrace.trace("out") as tracer, commtrace.trace("elsewhere"):
        dist.all_reduce(torch.ones(1))
    assert tracer.run.collectives["id"].to_list() == [0]
mp.start_processes(trace_too, nprocs=2, start_method="fork")
"""
    assert_whole(tmp_path, run(tmp_path, script), journals=6)
    assert commtrace.load(tmp_path / "elsewhere").collectives["rank"].to_list() == [0, 1]


def test_a_workers_exception_is_in_its_journal_and_its_traceback_is_unchanged(tmp_path):
    script = """
def fail(rank):
    join(rank, size=1)
    dist.barrier()
    init_process_group("gloo")
worker = mp.get_context("fork").Process(target=fail, args=[0])
worker.start()
worker.join()
mp.start_processes(fail, start_method="fork")
"""
    traced = run(tmp_path, script)
    plain = command("job.py", cwd=tmp_path, PORT0=str(free_port()))
    assert traced.returncode == plain.returncode == 1
    assert traced.stderr.endswith("commtrace: next, run: commtrace diagnose out\n")
    if sys.version_info >= (3, 11):
        assert [line for line in traced.stderr.splitlines() if line.startswith("  File")] == [
            line for line in plain.stderr.splitlines() if line.startswith("  File")
        ]
    for number in range(2):
        (message,) = read(tmp_path / "out", run=number).ranks["message"]
        assert message.startswith("ValueError: trying to initialize the default process group twice")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_exception_of_a_worker_with_its_own_run_method_is_in_its_journal(tmp_path, method):
    script = f"""
class Worker(mp.get_context("{method}").Process):
    def run(self):
        join(0, size=1)
        raise ValueError("planted")
if __name__ == "__main__":
    Worker().start()
"""
    run(tmp_path, script)
    assert read(tmp_path / "out").ranks["message"].to_list() == ["ValueError: planted"]


def test_helpers_with_a_group_of_their_own_do_not_hide_the_job(tmp_path):
    script = """
def save(rank, ready):
    ready.wait()
    join(rank, port=1)
    dist.barrier()

def train(rank):
    ready = mp.get_context("fork").Event()
    helper = mp.get_context("fork").Process(target=save, args=[rank, ready])
    helper.start()
    work(rank)
    ready.set()
    helper.join()
mp.start_processes(train, nprocs=2, start_method="fork")
"""
    assert run(tmp_path, script).returncode == 0
    assert commtrace.load(tmp_path / "out").collectives["op"].to_list() == ["all_reduce"] * 6
    assert commtrace.load(tmp_path / "out", run=-1).collectives["op"].to_list() == ["barrier"] * 2


def test_a_process_that_joins_again_as_another_rank_starts_another_run(tmp_path):
    script = """
def twice(rank):
    work(rank)
    join(1 - rank, port=1)
    dist.barrier()
mp.start_processes(twice, nprocs=2, start_method="fork")
"""
    assert run(tmp_path, script).returncode == 0
    runs = [commtrace.load(tmp_path / "out", run=number).collectives for number in range(2)]
    assert [calls["rank"].to_list() for calls in runs] == [[0, 0, 0, 1, 1, 1], [0, 1]]


def test_a_pools_workers_are_not_taken_for_dead_when_it_ends_them(tmp_path):
    script = "with mp.get_context('fork').Pool(2) as pool: pool.map(work, [0, 1], 1)"
    assert_whole(tmp_path, run(tmp_path, script))


def test_a_rank_that_waits_in_vain_for_its_peers_is_known_by_its_rank(tmp_path):
    script = """
from datetime import timedelta
def wait(_):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), timedelta(seconds=0.3), 3, 1)
mp.start_processes(wait, start_method="fork")
"""
    assert run(tmp_path, script, "--stall-after=0.05").returncode == 1
    tables = read(tmp_path / "out")
    assert (tables.world_size, tables.ranks["rank"].to_list()) == (3, [1])
    assert tables.stall_frames.height > 0


def test_a_rank_that_cannot_be_followed_is_named_with_the_remedy(tmp_path):
    script = """
if not sys.argv[1:]:
    copy = subprocess.Popen([sys.executable, "-E", __file__, "again"])
    work(0)
    copy.wait()
else:
    work(1)
"""
    result = run(tmp_path, script)
    absent, remedy = commtrace.load(tmp_path / "out").notes
    assert absent == "The run had 2 ranks, but there is no journal of rank 1."
    assert "-E" in remedy and "put `commtrace exec` after" in remedy
    assert result.returncode == 0 and absent in result.stderr and remedy in result.stderr


def test_a_job_that_joins_no_group_says_so(tmp_path):
    result = run(tmp_path, "")
    why, _ = commtrace.load(tmp_path / "out").notes
    assert why == "No calls were recorded, because no traced process joined a process group."
    assert result.returncode == 0 and why in result.stderr


@pytest.mark.parametrize(
    ("before", "after", "flag"),
    [
        (["--local_rank=1"], [], "--local_rank=1"),
        (["--local-rank", "1"], [], "--local-rank=1"),
        ([], ["--local-rank=0"], "--local-rank=0"),
    ],
)
def test_a_launchers_local_rank_goes_on_to_the_script(tmp_path, before, after, flag):
    (tmp_path / "job.py").write_text("import sys; print(*sys.argv)")
    result = command("-m", "commtrace", *before, "run", *after, "job.py", "--own", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, f"job.py {flag} --own\n")
