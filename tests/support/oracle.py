"""What transformers makes of a conversation, in float32."""

import pytest
import torch
import transformers


class Oracle:
    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.has_vision = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText if self.has_vision else transformers.AutoModelForCausalLM
        )
        self.model = kind.from_pretrained(folder, dtype=torch.float32).eval()
        self.model.generation_config.eos_token_id = None
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = (
            transformers.AutoProcessor.from_pretrained(folder) if self.has_vision else self.tokenizer
        )

    def inputs(self, messages, **image_options):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        parts = [
            part
            for message in messages
            if isinstance(message["content"], list)
            for part in message["content"]
        ]
        if images := [part["image"] for part in parts if part["type"] == "image"]:
            return self.processor(text=text, images=[images], return_tensors="pt", **image_options)
        return self.tokenizer(text, return_tensors="pt", add_special_tokens=False)

    @torch.no_grad()
    def generate(self, messages, count, choose=None, **image_options):
        """`count` tokens, past any EOS, and each one's logits. `choose(logits, prompt, output)` replaces argmax."""
        inputs = self.inputs(messages, **image_options)
        prompt = inputs["input_ids"][0].tolist()

        def force_choice(ids, scores):
            token = choose(scores[0].clone(), prompt, ids[0, len(prompt) :].tolist())
            return torch.nn.functional.one_hot(torch.tensor([token]), scores.shape[1]).float()

        out = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            use_cache=True,
            logits_processor=[force_choice] if choose else [],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return prompt, out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits)


async def assert_matches(engine, oracle, messages, count=12, tolerance=2e-4, **image_options):
    """The same prompt length and greedy tokens, and the same 20 best log-probabilities at every step."""
    reply = await engine.chat(
        messages,
        max_tokens=count,
        temperature=0,
        ignore_eos=True,
        logprobs=True,
        top_logprobs=20,
        mm_processor_kwargs=image_options,
    )
    prompt, tokens, logits = oracle.generate(messages, count, **image_options)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.token_ids == tokens
    for step, expected in zip(reply.logprobs, logits.log_softmax(-1), strict=True):
        ours = [step, *step.top]
        assert len(ours) == 21
        theirs = expected[[item.token_id for item in ours]].tolist()
        assert [item.logprob for item in ours] == pytest.approx(theirs, abs=tolerance)
