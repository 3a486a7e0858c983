"""`Trainer`, `pipeline` and device maps, with PEFT and `kernels`, against the same programs on the CPU."""

import functools

import pytest
import torch

from tests.support.modules import assert_near

pytestmark = pytest.mark.host
TOKENS = torch.randint(100, (8, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture
def load(transformers, llama):
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(llama, **options)


@pytest.fixture
def trainer(transformers):
    def make(model, **options):
        options = dict(max_steps=3, per_device_train_batch_size=4, per_device_eval_batch_size=4) | options
        arguments = transformers.TrainingArguments("out", learning_rate=1e-2, logging_steps=1, **options)
        return transformers.Trainer(model=model, args=arguments, train_dataset=DATA, eval_dataset=DATA)

    return make


def losses(trainer, **options):
    trainer.train(**options)
    return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({}, torch.float32, 1e-4),
        ({"activation_checkpointing": True, "gradient_accumulation_steps": 2}, torch.float32, 1e-4),
        ({"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}, torch.float32, 1e-4),
        ({"bf16": True}, torch.bfloat16, 2e-2),
        ({"fp16": True}, torch.float16, 5e-3),
    ],
    ids=["default", "checkpointing", "evaluation", "bf16", "fp16"],
)
def test_trainer_has_the_cpus_losses(options, dtype, tolerance, load, trainer):
    # Each type compiles its own kernels, and what float16 adds to bfloat16 is only the scaling of the loss.
    load = functools.partial(load, num_hidden_layers=0 if dtype == torch.float16 else 2)
    expected = losses(on_cpu := trainer(load(), use_cpu=True, **options | {"bf16": False, "fp16": False}))
    assert on_cpu.model.device.type == "cpu"
    model, seen = load(), set()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: seen.add((logits.device.type, logits.dtype)))
    assert losses(trainer(model, **options)) == pytest.approx(expected, rel=tolerance)
    assert seen == {("ruda", dtype)}


def test_seq2seq_trainer_generates_the_cpus_tokens(transformers, load):
    def tokens(use_cpu):
        options = dict(max_steps=2, per_device_train_batch_size=4, predict_with_generate=True, use_cpu=use_cpu)
        arguments = transformers.Seq2SeqTrainingArguments("out", learning_rate=1e-2, **options)
        trainer = transformers.Seq2SeqTrainer(load(pad_token_id=103), arguments, train_dataset=DATA)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if use_cpu else "ruda")
        return trainer.predict(DATA[:4], max_new_tokens=2).predictions.tolist()

    assert tokens(use_cpu=False) == tokens(use_cpu=True)


@pytest.mark.parametrize("shimmed", [True, False])
def test_a_resumed_run_with_dropout_has_the_uninterrupted_losses(shimmed, load, trainer, unshim):
    expected = losses(trainer(load(attention_dropout=0.5), save_steps=1))
    if not shimmed:
        unshim("transformers.Trainer._load_rng_state")
    resumed = losses(trainer(load(attention_dropout=0.5), save_steps=1), resume_from_checkpoint="out/checkpoint-1")
    assert (resumed == expected) == shimmed


def test_a_checkpoint_of_the_cpu_resumes_on_the_device(load, trainer):
    expected = losses(trainer(load(), use_cpu=True, save_steps=1))
    assert losses(trainer(load()), resume_from_checkpoint="out/checkpoint-1") == pytest.approx(expected, rel=1e-4)


def test_trainer_keeps_cuda_unless_it_is_told_otherwise(transformers, accelerate, with_cuda, monkeypatch):
    monkeypatch.setattr(accelerate.state, "check_cuda_p2p_ib_support", lambda: True)
    assert transformers.TrainingArguments("out").device.type == accelerate.PartialState().device.type == "cuda"
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "ruda")
    assert transformers.TrainingArguments("out").device.type == accelerate.PartialState().device.type == "ruda"


def test_the_arguments_need_their_shims(transformers, unshim):
    unshim("transformers.TrainingArguments._setup_devices.func")
    assert transformers.TrainingArguments("out").device.type == "cpu"
    unshim("transformers.training_args.is_torch_bf16_gpu_available")
    with pytest.raises(ValueError, match="bf16"):
        transformers.TrainingArguments("out", bf16=True)


@pytest.mark.parametrize("device", ["cpu", "ruda"])
def test_a_lora_adapter_is_trained_saved_loaded_and_merged(device, peft, load, trainer):
    def tuned(folder, **options):
        torch.manual_seed(0)
        model = peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM", r=8))
        history = losses(trainer(model, **options))
        model.save_pretrained(folder)
        return history, model.eval()

    (expected, on_cpu), (history, _) = tuned("theirs", use_cpu=True), tuned("ours")
    assert history == pytest.approx(expected, rel=1e-4)
    loaded = peft.PeftModel.from_pretrained(load().to(device), "ours")
    assert {p.device.type for p in loaded.parameters()} == {device}
    with torch.no_grad():
        logits = loaded.merge_and_unload()(TOKENS[:4].to(device)).logits
        assert_near(logits.to("ruda"), on_cpu(TOKENS[:4]).logits, 1e-3)


SPLIT = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": "ruda", "model.norm": 0, "lm_head": 0}
DEVICE_MAPS = {
    "auto": {"device_map": "auto"},
    "name": {"device_map": "ruda"},
    "index": {"device_map": {"": 0}},
    "cpu offload": {"device_map": SPLIT | {"model.layers.1": "cpu"}},
    "disk offload": {"device_map": SPLIT | {"model.layers.1": "disk"}, "offload_folder": "offload"},
    "max_memory": {"device_map": "auto", "max_memory": {0: "80KB", "cpu": "1GB"}},
}


@pytest.mark.parametrize("name", DEVICE_MAPS)
def test_a_device_map_gives_the_cpus_logits_and_text(name, transformers, llama, load):
    model, tokenizer = load(**DEVICE_MAPS[name]), transformers.AutoTokenizer.from_pretrained(llama)
    assert model.device.type == "ruda"
    assert any(p.is_meta for p in model.parameters()) == (name not in ("auto", "name", "index"))
    with torch.no_grad():
        assert_near(model(TOKENS[:4].to("ruda")).logits, load()(TOKENS[:4]).logits)
    generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    on_cpu = transformers.pipeline("text-generation", llama, device="cpu")
    assert generator.device.type == "ruda"
    options = {"max_new_tokens": 2, "do_sample": False}
    assert generator("1 2 3", **options) == on_cpu("1 2 3", **options)


def test_an_offloaded_cache_gives_the_cpus_text(load, unshim):
    model, prompt, options = load().to("ruda"), TOKENS[:1, :3], {"max_new_tokens": 2, "return_dict_in_generate": True}
    generate = functools.partial(model.generate, prompt.to("ruda"), cache_implementation="offloaded", **options)
    got = generate()
    assert got.sequences.tolist() == load().generate(prompt, **options).sequences.tolist()
    assert got.past_key_values.layers[-1].keys.device.type == "cpu"
    unshim("torch.cuda.default_stream")
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"(?i)cuda|nvidia"):
        generate()


def test_kernels_needs_its_shim(load, unshim):
    unshim("kernels._internals.layer.kernelize._validate_device_type")
    with pytest.raises(ValueError, match="Unsupported device type 'ruda'"):
        load(device_map="ruda")


@pytest.mark.parametrize("shimmed", [True, False])
def test_loading_allocates_no_buffer_of_the_whole_models_size(shimmed, load, unshim, largest_empty):
    if not shimmed:
        unshim("transformers.modeling_utils.caching_allocator_warmup")
    sizes = [p.nbytes for p in load(device_map="ruda").parameters()]
    assert (largest_empty() <= max(sizes)) == shimmed


@pytest.mark.parametrize(
    ("options", "device"),
    [({}, "ruda"), ({"device": 0}, "ruda"), ({"device": "ruda"}, "ruda"), ({"device_map": "auto"}, "ruda")]
    + [(options, "cpu") for options in ({"device": "cpu"}, {"device": -1}, {"device_map": "cpu"})],
)
def test_a_pipeline_takes_the_device_unless_it_asks_for_the_cpu(options, device, transformers, llama):
    generator = transformers.pipeline("text-generation", llama, **options)
    assert generator.device.type == generator.model.device.type == device


@pytest.mark.parametrize("shimmed", [True, False])
def test_a_pipeline_leaves_a_model_on_the_device(shimmed, transformers, llama, load, unshim):
    if not shimmed:
        unshim("transformers.Pipeline.__init__")
    model = load().to("ruda")
    transformers.pipeline("text-generation", model, tokenizer=transformers.AutoTokenizer.from_pretrained(llama))
    assert model.device.type == ("ruda" if shimmed else "cpu")
