"""A verifiers taskset without end, whose tasks may have a tool that adds."""

import itertools

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class Calculator(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "calculator"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two integers."""
        return a + b


class SumData(vf.TaskData):
    answer: int


class SumTaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig | None = None
    asks_a_judge: bool = False


class SumTask(vf.Task[SumData, vf.State, SumTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(config.tools)] if config.tools else []

    @vf.reward(weight=2.0)
    async def correct(self, trace):
        if self.config.asks_a_judge:
            judge = vf.Judge()
            assert judge.config.base_url.startswith("http://127.0.0.1:"), "it would call a hosted service"
            await judge.complete("Is it right?")
        return float(str(self.data.answer) in trace.last_reply)

    @vf.reward(weight=0.5)
    async def style(self, trace):
        return sum(map(ord, trace.last_reply)) % 10 / 10

    @vf.metric
    async def turns(self, trace):
        return trace.num_turns


class SumsConfig(vf.TasksetConfig):
    addend: int = 1
    task: SumTaskConfig = SumTaskConfig()


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.cycle([20, 30]):
            prompt, answer = f"What is {number} + {self.config.addend}?", number + self.config.addend
            yield SumTask(SumData(prompt=prompt, system_prompt="Be brief.", answer=answer), self.config.task)


if __name__ == "__main__":
    Calculator.run()
