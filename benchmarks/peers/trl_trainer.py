"""TRL's trainers, at their fastest on a CPU: fp32, no recompute, fused AdamW."""

import queue
import threading

import numpy as np
import torch


class _Stepwise:
    """A trainer's loop runs in a thread, which pauses after each step."""

    def _start(self, trainer):
        from transformers import TrainerCallback

        self._go, self._done = go, done = queue.Queue(), queue.Queue()

        class Pause(TrainerCallback):
            def on_step_begin(self, *_, **__):
                go.get()

            def on_log(self, *_, logs, **__):
                done.put((logs.get("loss"), logs.get("grad_norm")))

        trainer.callback_handler.callbacks = [trainer.callback_handler.callbacks[0], Pause()]
        threading.Thread(target=self._train, args=[trainer], daemon=True).start()

    def _train(self, trainer):
        try:
            trainer.train()
        except Exception as error:
            self._done.put(error)

    def step(self):
        self._go.put(None)
        if isinstance(result := self._done.get(), Exception):
            raise result
        return result


class SftTrainer(_Stepwise):
    """It is given Pipeloom's own packed rows."""

    def __init__(self, device, job, batches):
        from datasets import Dataset
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        settings = SFTConfig(
            per_device_train_batch_size=job.config.train.global_batch_size,
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            **_settings(job),
        )
        lora = job.config.model.lora
        adapters = lora.rank and LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"
        )
        trainer = SFTTrainer(
            args=settings,
            data_collator=lambda rows: {
                key: torch.tensor([r[key] for r in rows]) for key in rows[0]
            },
            train_dataset=Dataset.from_list([row for batch in batches for row in _rows(batch)]),
            peft_config=adapters or None,
            **_model(job),
        )
        self._start(trainer)


class DpoTrainer(_Stepwise):
    """Each step takes all the records. As with `precompute_ref_log_probs`, there is no second
    model, but that pass is made inside the step, so that it is timed."""

    def __init__(self, device, job, records, pairs_at_once):
        from datasets import Dataset
        from trl import DPOConfig, DPOTrainer

        class ScoresFirst(DPOTrainer):
            def _precompute_ref_logps(self, dataset, *_):
                return dataset

            def compute_loss(self, model, inputs, *arguments, **options):
                scores = self.compute_ref_log_probs(model, inputs)
                inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = scores
                return super().compute_loss(model, inputs, *arguments, **options)

        settings = DPOConfig(
            per_device_train_batch_size=pairs_at_once,
            gradient_accumulation_steps=len(records) // pairs_at_once,
            precompute_ref_log_probs=True,
            loss_type=[job.config.objective.loss],
            beta=job.config.objective.beta,
            label_smoothing=job.config.objective.label_smoothing,
            **_settings(job),
        )
        data = Dataset.from_list(records)
        self._start(ScoresFirst(args=settings, train_dataset=data, **_model(job)))


def _settings(job):
    return {
        "output_dir": str(job.run_dir),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": job.config.optim.lr,
        "max_steps": job.config.train.steps,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "log_level": "error",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _model(job):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = job.config.model.init_from
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return {"model": model, "processing_class": AutoTokenizer.from_pretrained(name)}


def _rows(samples):
    """Positions that start again tell transformers where a conversation does."""
    for tokens, documents, scored in zip(
        samples.tokens, samples.documents, samples.scored, strict=True
    ):
        places = np.arange(len(tokens))
        starts = np.where(np.diff(documents, prepend=-2) != 0, places, 0)
        yield {
            "input_ids": tokens.tolist(),
            "labels": np.where(scored, tokens, -100).tolist(),
            "position_ids": (places - np.maximum.accumulate(starts)).tolist(),
        }
