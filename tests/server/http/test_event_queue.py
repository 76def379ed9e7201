import asyncio
import threading
from unittest import mock

from pintpot.server.http import event_queue
from pintpot.server.http.event_queue import EventQueue


def test_nothing_is_lost_or_reordered_between_threads():
    async def read_all():
        box, taken = EventQueue(asyncio.get_running_loop()), []
        threading.Thread(target=lambda: [box.put(n, urgent=False) for n in range(20_000)]).start()
        while len(taken) < 20_000:
            taken += await asyncio.wait_for(box.take(linger=len(taken) % 2 == 1), 30)
        return taken

    assert asyncio.run(read_all()) == list(range(20_000))


def test_only_an_urgent_message_wakes_a_lingering_reader(monkeypatch):
    monkeypatch.setattr(event_queue, "LINGER_SECONDS", 3600)

    async def check():
        loop = mock.Mock(wraps=asyncio.get_running_loop())
        box = EventQueue(loop)
        reader = asyncio.create_task(box.take(linger=True))
        await asyncio.sleep(0)
        box.put("token", urgent=False)
        assert not loop.call_soon_threadsafe.called
        box.put("end")
        assert await asyncio.wait_for(reader, 30) == ["token", "end"]

    asyncio.run(check())
