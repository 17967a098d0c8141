"""Lightning and transformers' Trainer as people use them, and then with each finding's fix."""

import pytest
import torch

from tests.findings.support import as_json, calls_of, kinds
from tests.findings.test_data_parallel import trace
from tests.support.ranks import Pool, free_port

STEPS, METRICS = 4, 10


@pytest.fixture
def before_and_after(tmp_path, capsys):
    """The reports of a job without and with its fixes, on ranks of its own: frameworks keep global state."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pool = Pool(2, settings=lambda rank: {"RANK": str(rank), "LOCAL_RANK": str(rank), **shared})

    def run(job):
        for fixed in (False, True):
            pool.run(trace, tmp_path / str(fixed), job, fixed, str(tmp_path / "output"))
            yield as_json(capsys, "report", tmp_path / str(fixed))

    yield run
    pool.close()


def saved(report):
    return sum(row["calls_saved"] for row in report["findings"])


def logs_metrics(fixed, folder):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x):
            loss = self.layer(x).square().mean()
            values = loss.detach() + torch.arange(METRICS)
            for number, value in enumerate(self.trainer.strategy.reduce(values) if fixed else values):
                self.log(f"metric{number}", value, sync_dist=not fixed, on_step=True, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_steps=STEPS, default_root_dir=folder, **quiet
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(32, 4), batch_size=2))


def test_lightning_reduces_its_metrics_once(before_and_after):
    pytest.importorskip("lightning")
    before, after = before_and_after(logs_metrics)
    (finding,) = before["findings"]
    assert (finding["kind"], finding["calls"]) == ("metrics_one_by_one", 2 * METRICS * STEPS)
    assert saved(before) == calls_of(before) - calls_of(after)
    assert kinds(after) == []


def trains_a_llama(fixed, folder):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    options = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False} if fixed else {}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": not fixed}},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.ones(32, 4, dtype=torch.int64)]
    Trainer(model=model, args=arguments, train_dataset=data).train()


def test_the_trainer_is_advised_in_its_own_arguments(before_and_after):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    before, after = before_and_after(trains_a_llama)
    fixes = {row["kind"]: row["fix"] for row in before["findings"]}
    assert "`sync_each_batch`" in fixes.pop("reduced_every_microbatch")
    assert "`ddp_find_unused_parameters=False`" in fixes.pop("unused_parameter_search")
    assert "`ddp_broadcast_buffers=False`" in fixes.pop("buffer_broadcast")
    assert not fixes and kinds(after) == []
    # Without the search, DDP regroups its buckets once, with two broadcasts.
    assert saved(before) - 2 == calls_of(before) - calls_of(after)
