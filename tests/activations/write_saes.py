"""Rewrites fixtures/saes: tiny sparse autoencoders saved by three libraries, and what each library makes of them.

Run by hand, with the tests' packages and sae-lens 6.61.5, eai-sparsify 1.3.3 and dictionary-learning 0.1.0:

    PYTHONPATH=tests python tests/activations/write_saes.py

dictionary-learning asks for an old nnsight, which nothing here calls: install it with --no-deps, beside a current one.
"""

import json
import shutil
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

import sae_lens
import sparsify
import torch
import transformers
from dictionary_learning import trainers
from dictionary_learning.trainers.matryoshka_batch_top_k import MatryoshkaBatchTopKTrainer
from dictionary_learning.utils import load_dictionary
from sae_lens.saes.sae import SAEMetadata

from support import tiny

ROOT = Path(__file__).parent / "fixtures" / "saes"
PACKAGES = ["sae-lens", "eai-sparsify", "dictionary-learning", "torch", "transformers"]
MODEL = "tiny-llama"
TOKENS = [40, 41, 42, 43, 300, 17, 512, 77]
WIDTH, FEATURES = 64, 48
# No pre-activation is this near a cut, so rounding cannot change which features fire.
MARGIN = 2e-3
CLAMPED = ["lens-standard", "lens-jumprelu", "lens-topk", "dl-batch-top-k"]
LARGE = 20.0


def run(model, place, visit):
    """The logprob of each token after the first, with the activations at `place` replaced by `visit`'s result."""
    layer, point = place
    block = model.model.layers[layer]

    def before(_module, inputs):
        return (visit(inputs[0][0])[None], *inputs[1:])

    def after(_module, _inputs, output):
        return (visit(output[0][0])[None], *output[1:]) if isinstance(output, tuple) else visit(output[0])[None]

    # resid_mid is good only for reading: an edit there would reach the MLP but not the residual stream.
    inputs = {"resid_pre": block, "resid_mid": block.post_attention_layernorm}
    outputs = {"resid_post": block, "attn_out": block.self_attn, "mlp_out": block.mlp}
    if point in inputs:
        hook = inputs[point].register_forward_pre_hook(before)
    else:
        hook = outputs[point].register_forward_hook(after)
    with hook:
        logits = model(torch.tensor([TOKENS])).logits[0]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


class Lens:
    def __init__(self, kind, layer, point, **options):
        metadata = SAEMetadata(model_name=MODEL, hook_name=f"blocks.{layer}.hook_{point}")
        config = getattr(sae_lens, f"{kind}Config")(d_in=WIDTH, d_sae=FEATURES, metadata=metadata, **options)
        self.sae, self.place, self.k = getattr(sae_lens, kind)(config), (layer, point), options.get("k")

    def inputs(self, x):
        return self.sae.run_time_activation_norm_fn_in(x)

    def upcast(self):
        if self.sae.dtype == torch.float32:
            return self.sae
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return sae_lens.SAE.load_from_disk(folder, dtype="float32")

    def encode(self, x):
        return self.upcast().encode(x)

    def pre(self, x):
        sae = self.upcast()
        pre = sae.process_sae_in(x) @ sae.W_enc + sae.b_enc
        return pre * sae.W_dec.norm(dim=-1) if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False) else pre

    def save(self, folder):
        self.sae.save_model(folder)


class Sparsify:
    def __init__(self, layer, point, k):
        self.sae = sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(num_latents=FEATURES, k=k))
        self.place, self.k = (layer, point), k

    def inputs(self, x):
        return x

    def encode(self, x):
        values, indices, _ = self.sae.encode(x)
        return torch.zeros(len(x), FEATURES).scatter(1, indices, values)

    def pre(self, x):
        return self.sae.encoder(x - self.sae.b_dec)

    def save(self, folder):
        self.sae.save_to_disk(folder)


class Dictionary:
    def __init__(self, trainer, layer, **options):
        names = {"lm_name": MODEL, "layer": layer, "submodule_name": f"resid_post_layer_{layer}"}
        shape = {"activation_dim": WIDTH, "dict_size": FEATURES}
        self.trainer = trainer(steps=10_000, seed=0, device="cpu", **names, **shape, **options)
        self.sae, self.place = self.trainer.ae, (layer, "resid_post")
        # The batch kinds have a k too, but encode by their threshold.
        self.k = options["k"] if trainer is trainers.TopKTrainer else None

    def inputs(self, x):
        return x

    def encode(self, x):
        return self.sae.encode(x)

    def pre(self, x):
        sae = self.sae
        if getattr(sae, "apply_b_dec_to_input", True):
            x = x - (sae.bias if hasattr(sae, "bias") else sae.b_dec)
        return sae.encoder(x) if hasattr(sae, "encoder") else x @ sae.W_enc + sae.b_enc

    def save(self, folder):
        folder.mkdir()
        torch.save({name: tensor.cpu() for name, tensor in self.sae.state_dict().items()}, folder / "ae.pt")
        (folder / "config.json").write_text(json.dumps({"trainer": self.trainer.config}, indent=4))


def coders():
    return {
        "lens-standard": Lens("StandardSAE", 2, "resid_post"),
        "lens-jumprelu": Lens("JumpReLUSAE", 3, "resid_pre", apply_b_dec_to_input=False),
        "lens-topk": Lens("TopKSAE", 1, "mlp_out", k=5, rescale_acts_by_decoder_norm=True),
        "lens-rescaled": Lens("StandardSAE", 2, "resid_mid", normalize_activations="constant_norm_rescale"),
        "lens-layer-norm": Lens("StandardSAE", 4, "attn_out", normalize_activations="layer_norm"),
        "lens-bf16": Lens("StandardSAE", 2, "resid_post", dtype="bfloat16"),
        "lens-gated": Lens("GatedSAE", 2, "resid_post"),
        "sparsify/layers.3.mlp": Sparsify(3, "mlp_out", k=6),
        "sparsify/layers.5": Sparsify(5, "resid_post", k=4),
        "dl-batch-top-k": Dictionary(trainers.BatchTopKTrainer, 2, k=5),
        "dl-top-k": Dictionary(trainers.TopKTrainer, 3, k=5),
        "dl-standard": Dictionary(trainers.StandardTrainer, 1),
        "dl-jump-relu": Dictionary(trainers.JumpReluTrainer, 4),
        "dl-matryoshka": Dictionary(MatryoshkaBatchTopKTrainer, 2, k=5, group_fractions=[0.25, 0.25, 0.5]),
    }


def randomise(sae, scale, generator):
    """Fills in place, which keeps the library's strides: dictionary_learning saves some matrices transposed."""
    for name, tensor in sae.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name in ("W_enc", "encoder.weight"):
            tensor.copy_(noise / scale / WIDTH**0.5)
        elif name in ("W_dec", "decoder.weight"):
            norms = 0.5 + torch.rand(FEATURES, generator=generator)
            tensor.copy_(noise / WIDTH**0.5 * (norms[:, None] if name == "W_dec" else norms))
        elif name in ("b_dec", "bias"):
            tensor.copy_(0.3 * scale * noise)
        elif name == "threshold":
            tensor.copy_(0.2 + 0.4 * torch.rand(tensor.shape, generator=generator))
        else:
            tensor.copy_(0.3 * noise - 0.6)


def is_clear(coder, x):
    """Whether several features fire on each token, the cut drops some positive ones, and none is a close call."""
    pre, features = coder.pre(x), coder.encode(x)
    fired = features > 0
    torch.testing.assert_close(features, pre * fired)
    threshold = getattr(coder.sae, "threshold", None)
    gaps = [pre] if threshold is None else [pre, pre - threshold]
    # Gaps between neighbours settle both the order of the features and the edge of a top k.
    ranked, order = pre.sort(descending=True)
    gaps.append(ranked.diff()[fired.gather(1, order)[:, :-1]])
    cuts = (threshold is None and coder.k is None) or ((pre > 0) & ~fired).any()
    return cuts and fired.sum(1).min() >= (coder.k or 3) and all(gap.abs().min() > MARGIN for gap in gaps)


def rounded(value):
    return float(f"{value:.6g}")


def listed(row):
    return [[index, rounded(row[index])] for index in row.argsort(descending=True).tolist() if row[index] > 0]


def clamped(model, coder, features):
    """Silences one feature and raises another. Both fire on only some tokens, and each edit shows on its own."""

    def logprobs(clamp):
        def edit(x):
            found = coder.sae.encode(x)
            edited = found.clone()
            for index, value in clamp.items():
                edited[:, index] = value
            return x + coder.sae.decode(edited) - coder.sae.decode(found)

        return run(model, coder.place, edit)

    # The last token's activations reach no logprob.
    counts, totals = (features[:-1] > 0).sum(0), features[:-1].sum(0)
    off, on = [index for index in totals.argsort(descending=True).tolist() if 2 <= counts[index] <= 5][:2]
    clamp = {off: 0.0, on: LARGE}
    result = logprobs(clamp)
    for partial in ({}, {off: 0.0}, {on: LARGE}):
        assert (result - logprobs(partial)).abs().max() >= 0.05, (clamp, partial)
    return {"clamp": clamp, "logprobs": [rounded(value) for value in result]}


def activations(model, place):
    seen = []
    run(model, place, lambda x: seen.append(x.clone()) or x)
    return seen[0]


def main():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        saved = tiny.llama().save(Path(folder))
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32).eval()
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir(parents=True)

    expected = {"tokens": TOKENS, "versions": {name: version(name) for name in PACKAGES}, "features": {}, "clamped": {}}
    for name, coder in coders().items():
        x = activations(model, coder.place)
        scale = coder.inputs(x).square().mean().sqrt()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        for _ in range(1000):
            randomise(coder.sae, scale, generator)
            if name == "lens-gated" or is_clear(coder, x):
                break
        else:
            raise RuntimeError(f"no draw of {name} is clear of its cuts")
        coder.save(ROOT / name)
        if isinstance(coder, Dictionary):
            # Loading changes some of them.
            coder.sae, _ = load_dictionary(str(ROOT / name), "cpu")
        if name != "lens-gated":
            expected["features"][name] = [listed(row) for row in coder.encode(x)]
        if name in CLAMPED:
            expected["clamped"][name] = clamped(model, coder, coder.encode(x))
    (ROOT / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
