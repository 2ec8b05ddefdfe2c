"""What each process runs in test_distributed.py. Alone, it uses twice the batch size."""

import os
import sys

import fastai.distributed  # noqa: F401
import torch
import torch.distributed as dist
from fastai.text.all import SGD, Callback, CSVLogger, SaveModelCallback
from helpers import LINES, TEXT, Fail, SimPO, learner, loaders, weights
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from fastlm import GRPO, CausalLMDataLoaders, CheckpointCallback, Graded, causal_lm_learner, train_tokenizer
from fastlm.runtime.distributed import full_tensor


def scenarios(world):
    tok, out = train_tokenizer([TEXT], 300), {"rows": [], "exchanges": []}

    def count_exchanges(cb):
        if world > 1:
            cb.current_fit.replicas.register_comm_hook(
                None, lambda _, bucket: out["exchanges"].append(bucket.index()) or allreduce_hook(None, bucket)
            )

    def note_rows(cb):
        if cb.training:
            out["rows"].append([row for row in cb.yb[0].tolist() if max(row) >= 0])

    learn = learner(loaders(tok, by_line=True, bs=4 // world), accum_steps=2, opt_func=SGD)
    learn.freeze_to(2)
    learn.fit_one_cycle(1, 0.1, cbs=Callback(before_fit=count_exchanges, before_batch=note_rows))
    learn.unfreeze()
    with learn.distrib_ctx():
        learn.fit(1, 0.1, cbs=[SaveModelCallback(), CSVLogger()])
    out |= {
        "weights": weights(learn),
        "figures": list(learn.validate()),
        "suggestion": learn.lr_find(num_it=15, show_plot=False).valley,
    }

    # The last step has one row, so the second process has only filler, and a loss function that would give NaN on it.
    dls = loaders(tok, seq_len=len(loaders(tok).train_ds.stream) // 7 + 1, bs=2 // world)
    learn = learner(
        dls,
        settings={"n_positions": 512},
        opt_func=SGD,
        loss_func=lambda logits, y: torch.nn.functional.cross_entropy(logits.mT, y),
    )
    learn.fit(1, 0.1)
    out |= {"uneven": weights(learn), "uneven figures": list(learn.final_record)}

    for name, cbs in [
        ("straight", []),
        ("crashed", [CheckpointCallback("run", 2), Fail(3)]),
        ("resumed", [CheckpointCallback("run", 2), Fail(4)]),
    ]:
        learn = learner(loaders(tok), settings={"resid_pdrop": 0.2})
        torch.manual_seed(int(os.environ.get("RANK", 0)))
        try:
            learn.fit_steps(6, cbs=cbs)
        except RuntimeError:
            assert name == "crashed"
        out[name] = weights(learn)
    learn = learner(loaders(tok, bs=2 // world), settings={"n_layer": 1}, shard=True)
    learn.lm.provenance = learn.lm.provenance.reopened()
    learn.dls.loaders[1] = learn.dls.valid.new(LINES[60:61])  # so few rows that no clock makes it take a sample
    learn.fine_tune(minutes=0.02)
    out["tuned"] = learn.validate()[0], min(row["valid_loss"] for row in learn.recorder.rows)
    return out | preferences(tok, world) | objectives(tok, world) | sharded(tok, world)


def preferences(tok, world):
    records = [{"prompt": line[:9], "chosen": line[-9:], "rejected": "a"} for line in LINES[:13]]
    learn = learner(
        CausalLMDataLoaders.from_preferences(records, tok, records[:3], bs=4 // world, seed=0), opt_func=SGD
    )
    learn.fit(2, 0.1)
    return {"pairs": weights(learn), "pairs figures": list(learn.final_record[1:])}


def objectives(tok, world):
    "The last step has one item, so the second process has only filler."
    records = [{"prompt": line[:9], "chosen": line[-9:], "rejected": "a"} for line in LINES[:9]]
    first = learner(loaders(tok), opt_func=SGD)
    first.lm.provenance = first.lm.provenance.reopened()
    dls = CausalLMDataLoaders.from_preferences(records, tok, records[:3], bs=2 // world, seed=0)
    graded = Graded(lambda answer, reference: len(reference), max_new_tokens=2)
    learn = causal_lm_learner(
        dls, first.lm, objective=SimPO(), lora=2, accum_steps=2, replay=True, opt_func=SGD, metrics=graded
    )
    learn.fit(2, 0.5)
    out = {"simpo": weights(learn), "simpo figures": list(learn.final_record[1:])}
    dls = CausalLMDataLoaders.from_prompts(LINES[:3], tok, ["a"], bs=2 // world, seed=0)
    learn = learner(dls, objective=GRPO(lambda answer, reference: len(answer), 4, max_new_tokens=3))
    learn.fit(1, 1e-2)
    return out | {"grpo": weights(learn)}


def sharded(tok, world):
    "Five rows in the last step, so that the processes have different numbers of micro-batches."
    dls = CausalLMDataLoaders.from_texts(LINES[:21], tok, LINES[60:], by_line=True, bs=4 // world, seed=0)
    learn = learner(dls, accum_steps=2, grad_clip=0.1, shard=True)
    learn.create_opt()
    learn.opt.set_hyper("eps", 1e-3)  # or rounding decides the step of a weight whose gradient is nothing
    learn.freeze_to(2)
    learn.fit_one_cycle(1, slice(1e-3, 1e-2))
    learn.unfreeze()
    learn.fit(1, 1e-2, cbs=SaveModelCallback())
    return {
        "sharded": {name: full_tensor(p) for name, p in weights(learn).items()},
        "sharded figures": [*learn.validate(), learn.evaluate("the cat sat").loss],
        "sharded text": learn.generate("the", 5, 0),
    }


if __name__ == "__main__":
    torch.save(scenarios(2), f"{sys.argv[1]}/rank{dist.get_rank()}.pt")
    dist.barrier()
    if sys.argv[2:] == ["die"]:
        die = Callback(before_batch=lambda cb: os._exit(3) if cb.train_iter == 2 and dist.get_rank() else None)
        learner(loaders(train_tokenizer([TEXT], 300))).fit(9, cbs=die)
