"""TRL's SFTTrainer, at its fastest on a CPU: packed rows, fp32, no recompute, fused AdamW."""

import queue
import threading

import numpy as np
import torch


class SftTrainer:
    """It is given Pipeloom's own rows. Its loop runs in a thread, which pauses after each step."""

    def __init__(self, device, job, batches):
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
        from trl import SFTConfig, SFTTrainer

        self._go, self._done = go, done = queue.Queue(), queue.Queue()

        class Pause(TrainerCallback):
            def on_step_begin(self, *_, **__):
                go.get()

            def on_log(self, *_, logs, **__):
                done.put((logs.get("loss"), logs.get("grad_norm")))

        config, name, lora = job.config, job.config.model.init_from, job.config.model.lora
        settings = SFTConfig(
            output_dir=str(job.run_dir),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=config.optim.lr,
            per_device_train_batch_size=config.train.global_batch_size,
            max_steps=len(batches),
            train_sampling_strategy="sequential",
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            logging_steps=1,
            log_level="error",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        adapters = lora.rank and LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            settings,
            data_collator=lambda rows: {
                key: torch.tensor([r[key] for r in rows]) for key in rows[0]
            },
            train_dataset=Dataset.from_list([row for batch in batches for row in _rows(batch)]),
            processing_class=AutoTokenizer.from_pretrained(name),
            peft_config=adapters or None,
        )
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
