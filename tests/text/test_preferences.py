"""The manual's example of preference tuning, against its formula on one unpadded answer at a time."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.manual.pages import saved_files
from tests.strategies.harness import init_process_group, on_ranks, trainer_for, weights_of
from tests.text.tiny import make_tokenizer, prose, stock_model, write_model

ROWS = [{"prompt": prose(n, n), "chosen": prose(9 - n, 10 + n), "rejected": prose(4, 20 + n)} for n in range(1, 8)]


def log_likelihood(network, prompt, answer):
    encode = make_tokenizer().encode
    asked, answered = encode(f"<s>user\n{prompt}</s>\n<s>assistant\n"), f"{answer}</s>\n"
    tokens = torch.tensor(encode(f"<s>user\n{prompt}</s>\n<s>assistant\n{answered}"))
    return network(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[len(asked) - 1 :].sum()


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_the_example_takes_the_steps_of_the_formula(processes, layout):
    init_process_group(processes)
    if dist.get_rank() == 0:
        make_tokenizer(template=True).save_pretrained(write_model("tiny"))
    dist.barrier()
    exec(saved_files()["dpo.py"], example := {})

    class WithSGD(example["DPO"]):
        def configure_optimizers(self):
            return torch.optim.SGD(self.policy.parameters(), lr=0.05)

    module, trainer = WithSGD("tiny", "unused"), trainer_for(layout, processes, max_epochs=1)
    trainer.fit(module, DataLoader(ROWS, 4, collate_fn=module.collate))

    policy, reference = stock_model("tiny"), stock_model("tiny").requires_grad_(False)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.05)
    for rows in (ROWS[:4], ROWS[4:]):
        for row in rows:
            chosen, rejected = (
                log_likelihood(policy, row["prompt"], row[key]) - log_likelihood(reference, row["prompt"], row[key])
                for key in ("chosen", "rejected")
            )
            (-torch.sigmoid(0.1 * (chosen - rejected)).log() / len(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = {name[7:]: value for name, value in weights_of(trainer).items() if name.startswith("policy.")}
    torch.testing.assert_close(found, dict(policy.state_dict()), rtol=0, atol=1e-5)
