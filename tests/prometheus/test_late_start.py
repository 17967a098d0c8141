"""A watch that begins once the size limit has dropped calls still counts them all."""

import torch
import torch.distributed as dist

import commtrace
from commtrace.tables.journal.cursor import Cursor
from commtrace.watch.metrics import Metrics
from commtrace.watch.snapshot import Snapshot
from tests.prometheus.support import total


def test_the_counters_equal_the_calls_made_and_the_report(fake_world, tmp_path):
    cursor, metrics, tensor = Cursor(tmp_path), Metrics(), torch.ones(4)

    def catch_up():
        while True:
            cursor.poll()
            metrics.update(Snapshot("running", cursor.run), cursor.news())
            if not cursor.behind:
                return

    with commtrace.trace(tmp_path, max_size=1 << 20):
        for step in range(30):
            for _ in range(1000):
                dist.all_reduce(tensor)
            dist.broadcast(tensor, 0)
            commtrace.step()
            if step >= 15:
                catch_up()
    catch_up()

    run = commtrace.load(tmp_path)
    assert run.collectives.height < 15_000
    assert total(metrics, "commtrace_calls_total", "op") == {("all_reduce",): 30_000, ("broadcast",): 30}
    assert total(metrics, "commtrace_call_bytes_total") == {(): 16 * 30_030}
    reported = {(row["op"],): row["bytes"] for row in run.report()["by_op"]}
    assert total(metrics, "commtrace_call_bytes_total", "op") == reported
