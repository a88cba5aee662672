"""Times OpenVINO's first token, with its default settings, for each image whose path arrives on stdin.

`beside_peer.py` runs it in a Python that has optimum-intel. Uninstall openvino-telemetry there first.
"""

import sys
import time
from contextlib import redirect_stdout

from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoProcessor

name, text = sys.argv[1:]
with redirect_stdout(sys.stderr):
    model = OVModelForVisualCausalLM.from_pretrained(name, export=True)
processor = AutoProcessor.from_pretrained(name)
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
for line in sys.stdin:
    started = time.perf_counter()
    inputs = processor(text=prompt, images=[Image.open(line.strip()).convert("RGB")], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    print(time.perf_counter() - started, flush=True)
