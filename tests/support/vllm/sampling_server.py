"""A stand-in server that samples with transformers from the weights that it is sent."""

import threading
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.vllm.fake_vllm import GENERATE


class Sampler:
    def __init__(self, fake, model_folder, change=lambda syncs, tensors: tensors):
        """`change` gives the tensors that it loads in place of those sent."""
        self.fake, self.change = fake, change
        self.model, self.lock = AutoModelForCausalLM.from_pretrained(model_folder), threading.Lock()
        self.syncs = []  # the tensors' names in each, by the pipeline stage that sent them
        fake.routes |= {"/collective_rpc": self.reload, GENERATE: self.generate}

    def reload(self, body):
        self.syncs.append(by_stage := {})
        for path in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
            tensors = load_file(path)
            by_stage.setdefault(int(path.name.split("-")[1]), []).extend(tensors)
            self.model.load_state_dict(self.change(len(self.syncs), tensors), strict=False)
        return 200, {}

    @torch.no_grad()
    def generate(self, body):
        if not body:
            return 405, {}
        parameters, ids, logprobs = body["sampling_params"], [], []
        generator, stops = torch.Generator().manual_seed(parameters["seed"]), set(parameters["stop_token_ids"])
        while len(ids) < parameters["max_tokens"] and not stops & set(ids):
            with self.lock:
                logits = self.model(torch.tensor([body["token_ids"] + ids])).logits[0, -1] / parameters["temperature"]
            ids.append(torch.multinomial(logits.softmax(-1), 1, generator=generator).item())
            logprobs.append({"logprob": logits.log_softmax(-1)[ids[-1]].item()})
        reason = "stop" if stops & set(ids) else "length"
        return self.fake.completion(body, token_ids=ids, logprobs={"content": logprobs}, finish_reason=reason)
