"""What agents do to their prompts, in token ids. Each pattern is a function that asks `ask`."""

import random
from itertools import accumulate, takewhile

from pintpot.engine.chunking import MIN_GAIN
from tests.support.driver import alone, greedy

START, END, THINK = 47, 48, 49


def common_length(a, b):
    return sum(takewhile(bool, map(int.__eq__, a, b)))


class Day:
    """Asks an engine, and checks each answer against a cold run and each re-read against 1,024."""

    def __init__(self, start_engine, assert_same, answer_tokens=12, shrink=1):
        self._shrink = shrink
        self._answer_tokens = answer_tokens
        self._start_engine = start_engine
        self._assert_same = assert_same
        self._random = random.Random(0)
        self._seen = [[]]
        self.engine = start_engine()
        self.reread = []

    def text(self, length):
        return self._random.choices(range(START), k=max(length // self._shrink, min(length, 9)))

    def ask(self, *messages):
        rendered = [[START, *message, END] for message in messages]
        prompt = [token for message in rendered for token in message] + [START, THINK]
        boundaries = [*accumulate(map(len, rendered)), len(prompt) - 1]
        request = greedy(prompt, self._answer_tokens, top_logprobs=5, boundaries=boundaries)
        run = alone(self.engine, request)
        shared = max(common_length(prompt, earlier) for earlier in self._seen)
        self.reread.append(shared - run.finish.cached_tokens)
        assert self.reread[-1] <= 1024 // self._shrink
        self._assert_same(run)
        self._seen.append(prompt + run.ids[:-1])
        return [THINK, *run.ids]

    def restart(self):
        self.engine.close()
        self.engine = self._start_engine()


def a_working_day(day):
    system = day.text(1300)
    history = [system]
    for length in (900, 150, 1500, 40):
        history += [day.text(length)]
        history += [day.ask(*history)]
    middle = len(history[5]) * 3 // 4
    history[5] = [*history[5][:middle], *day.text(60), *history[5][middle + 3 :]]
    history += [day.text(30)]
    history += [day.ask(*history)]
    day.ask(system, day.text(500))
    history += [day.text(80)]
    history += [day.ask(*history)]
    day.restart()
    day.ask(*history, day.text(50))
    day.ask(system, day.text(100))
    day.ask(*history[:3], [*history[3][:100], *day.text(9)])


def a_header_that_changes_after_the_tools(day):
    tools, system, question = day.text(1500), day.text(300), day.text(200)
    for _ in range(3):
        day.ask([*tools, *day.text(5), *system], question)


def a_reminder_after_every_tool_result(day):
    history = [day.text(1200), day.text(100)]
    for _ in range(4):
        history += [day.ask(*history), day.text(300), day.text(40)]


def a_reminder_that_moves_to_the_newest_message(day):
    history, reminder = [day.text(1200)], day.text(60)
    for _ in range(3):
        question, loop = day.text(400), []
        for _ in range(2):
            loop += [day.ask(*history, question + reminder, *loop), day.text(350)]
        history += [question, *loop]


def retrieved_text_on_the_last_message_only(day):
    history = [day.text(1200)]
    for _ in range(4):
        question = day.text(90)
        history += [question, day.ask(*history, day.text(1100) + question)]


def reasoning_dropped_from_history(day):
    history = [day.text(1200)]
    for _ in range(4):
        history += [day.text(300)]
        history += [day.ask(*history)[8:]]


def a_timestamp_at_the_end_of_the_system_block(day):
    system, history = day.text(1900), []
    for _ in range(3):
        history += [day.text(200)]
        history += [day.ask(system + day.text(6), *history)]


def titles_and_sub_agents_between_turns(day):
    history, other_system = [day.text(1500)], day.text(600)
    for _ in range(3):
        history += [day.text(300)]
        history += [day.ask(*history)]
        day.ask(day.text(30) + history[-2])
        day.ask(other_system, day.text(400))


# The most that each may read again where the back end can snapshot at any token.
PATTERNS = {
    a_working_day: 1024,
    a_header_that_changes_after_the_tools: 1024,
    a_reminder_after_every_tool_result: 0,
    a_reminder_that_moves_to_the_newest_message: 1024,
    retrieved_text_on_the_last_message_only: MIN_GAIN,
    reasoning_dropped_from_history: 0,
    a_timestamp_at_the_end_of_the_system_block: 1024,
    titles_and_sub_agents_between_turns: 8,
}
