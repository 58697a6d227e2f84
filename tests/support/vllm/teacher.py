"""A server that scores prompts as vLLM does, with transformers' model, for tests that cannot wait for the real one."""

import threading
from pathlib import Path

import torch

from megatron_grpo.chat.tokenizer import load_tokenizer
from tests.support import oracle
from tests.support.vllm.fake_vllm import FakeVllm


class TeacherServer(FakeVllm):
    def __init__(self, folder):
        super().__init__(folder)
        self.model, self.tokenizer, self.scored = oracle.load(folder), load_tokenizer(Path(folder)), 0
        self.card = {"root": "org/teacher", "max_model_len": 512}
        self.routes |= {
            "/v1/models": lambda body: (200, {"data": [self.card]}),
            "/detokenize": lambda body: (200, {"prompt": self.tokenizer.decode(body["tokens"])}),
            "/tokenize": lambda body: (200, {"tokens": self.tokenizer.apply_chat_template(body["messages"]).input_ids}),
            "/v1/completions": self.score,
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @torch.no_grad()
    def score(self, body):
        if max(ids := body["prompt"]) >= self.model.config.vocab_size:
            return 400, {"error": {"message": "out of vocabulary"}}
        self.scored += 1
        logprobs = self.model(torch.tensor([ids])).logits[0].log_softmax(1)
        entries = [{str(token): {"logprob": logprobs[place, token].item()}} for place, token in enumerate(ids[1:])]
        return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}
