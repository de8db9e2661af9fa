"""Prints the median time in milliseconds to the first streamed byte of an answer, on one connection.

Arguments: the port, the path, the key, and the size of the request in bytes.
"""

import http.client
import json
import statistics
import sys
import time

port, path, key, size = sys.argv[1:]
messages = [{"role": "user", "content": "A line of a file that was read.\n" * 30}] * (int(size) // 1000)
body = json.dumps({"max_tokens": 1000, "stream": True, "messages": messages}).encode()
connection = http.client.HTTPConnection("127.0.0.1", int(port))
times = []
for _ in range(100):
    began = time.perf_counter()
    connection.request("POST", path, body, {"x-api-key": key})
    response = connection.getresponse()
    first = response.read(1)
    times.append(time.perf_counter() - began)
    assert response.status == 200 and first and b"Hello" in response.read()
    time.sleep(0.02)
print(statistics.median(times) * 1000)
