from transformers import TrainingArguments

arguments = TrainingArguments("run", max_steps=2, report_to=[], use_cpu=True)
data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
