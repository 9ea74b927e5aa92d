"""The names of the files in a bundle. docs/formats.md says what each one holds."""

MANIFEST = "manifest.json"
CONFIG = "hps.json"
GRAPH = "model.onnx"
TABLES = "tables"
SERVING = "serving.json"

# A trained model has these.
FEATURES = "features.json"
METRICS = "metrics.json"
REPORT = "report.html"
TRAINING = "training.npz"

# A text model has these.
TEXT = "text.json"
TOKENIZER = "tokenizer.json"
SAMPLES = "samples.json"

# `hotrow engine` writes these. NEXT_ENGINE becomes ENGINE once the plan is in place.
PLAN = "model.plan"
ENGINE = "engine.json"
NEXT_ENGINE = ".engine.json.next"
CALIBRATION = "fp8.json"
