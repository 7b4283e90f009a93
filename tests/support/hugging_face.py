"""Small models of Hugging Face's libraries, with random weights. They need no download."""

import torch

PAD = 1


def tokenizer(side="right"):
    """Its words are <0> to <29>."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(30)}, unk_token="<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=f"<{PAD}>", eos_token="<2>", padding_side=side
    )


def texts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = (torch.randint(3, 30, (length,), generator=generator) for length in lengths)
    return [" ".join(f"<{n}>" for n in row.tolist()) for row in rows]


def batch(some, side="right"):
    """As a collator for language models makes it."""
    x = dict(tokenizer(side)(some, padding=True, return_tensors="pt"))
    return x | {"labels": x["input_ids"].where(x["attention_mask"] == 1, -100)}


def _config(kind, dropout):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": PAD, "bos_token_id": 2, "eos_token_id": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **tokens, num_labels=4)
    config.intermediate_size = 16
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
    return config


def classifier(kind="Roberta", dropout=0.1):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_config(_config(kind, dropout))


def language_model(kind="GPT2", dropout=0.1):
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

    auto = AutoModelForMaskedLM if "ert" in kind else AutoModelForCausalLM
    return auto.from_config(_config(kind, dropout))


def sentence_model(folder, dropout=0.1):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel

    AutoModel.from_config(_config("Bert", dropout)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if torch.distributed.is_initialized():  # only rank 0 has saved the model
        torch.distributed.barrier()
    return SentenceTransformer(str(folder), device="cpu")


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@torch.no_grad()
def disturb(model, size=0.02):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += size * torch.randn(weight.shape, generator=generator)
