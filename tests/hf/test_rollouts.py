import json
import signal
import subprocess
import sys

import pytest
import torch

import sametoken.hf
from tests.support import grpo_run


def test_a_run_that_is_killed_and_resumed_has_the_same_rollouts(checkpoint, tmp_path, monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "TRL_EXPERIMENTAL_SILENCE"):
        monkeypatch.setenv(name, "1")
    trainer = grpo_run.train(checkpoint(), tmp_path / "whole", tmp_path / "whole.log")
    broken = (checkpoint(), tmp_path / "broken", tmp_path / "broken.log")
    killed = subprocess.run([sys.executable, grpo_run.__file__, *broken, "3"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    grpo_run.train(*broken)
    whole, resumed = (
        [*map(json.loads, (tmp_path / name).read_text().splitlines())] for name in ("whole.log", "broken.log")
    )
    assert resumed == whole[:3] + whole[2:]
    assert all(
        len({*map(tuple, each["prompt_ids"])}) == 2 < len({*map(tuple, each["completion_ids"])}) for each in whole
    )

    trainer.model.train()
    result = sametoken.hf.grpo_rollout(["the", "the"], trainer)
    assert result["completion_ids"][0] != result["completion_ids"][1]
    trainer.model.generation_config.update(suppress_tokens=result["completion_ids"][0], repetition_penalty=9.0)
    trainer.model.model.layers[0].self_attn.attention_dropout = 0.5
    assert sametoken.hf.grpo_rollout(["the", "the"], trainer) == result  # only the trainer's own settings count
    trainer.model.eval()
    prompt, completion = result["prompt_ids"][0], result["completion_ids"][0]
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / 0.9
    trained = logits.log_softmax(-1)[range(len(completion)), completion].tolist()
    assert result["logprobs"][0] == pytest.approx(trained, abs=1e-3)
