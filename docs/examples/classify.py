"""Word vectors as the first step of a scikit-learn Pipeline, which is then saved whole.

python classify.py LABELLED.tsv MODEL.joblib    where each line is a label, a tab and a text
"""

import sys
from pathlib import Path

import joblib
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import rayvec

rows = [line.split("\t", 1) for line in Path(sys.argv[1]).read_text().splitlines()]
labels, texts = zip(*rows, strict=True)

vectors = rayvec.train([text.split() for text in texts], sample=0)
classifier = make_pipeline(FunctionTransformer(vectors.embed), LogisticRegression())
classifier.fit(texts, labels)
joblib.dump(classifier, sys.argv[2])
