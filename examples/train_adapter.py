"""Train a small LoRA adapter on the experts of one Granite layer, with PEFT. It takes a few minutes on a CPU.

python examples/train_adapter.py my-adapter
moecheck check --model ibm-granite/granite-3.1-1b-a400m-instruct --adapter my-adapter --prompt "The kernel is"
"""

import argparse

import peft
import torch
import transformers

from moecheck import optimized

TEXT = "The kernel is right only when every token, expert and adapter gives the answer that the formula gives."


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", help="the folder for the adapter")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layer", type=int, default=22, help="a late one keeps the backward pass short")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--optimized", action="store_true", help="run the experts on moecheck's layer, best on a GPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    experts = [name for name, weight in model.named_parameters() if f".{options.layer}." in name and weight.ndim == 3]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=experts)
    )
    model.to(options.device)
    if options.optimized:
        optimized.patch_experts(model)
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt")["input_ids"]
    ids = ids.to(options.device)
    optimizer = torch.optim.AdamW((weight for weight in model.parameters() if weight.requires_grad), lr=2e-3)
    for step in range(options.steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
