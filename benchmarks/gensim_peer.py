"""gensim as a whole command: gensim_peer.py CORPUS OUTPUT SETTINGS_AS_JSON. Prints its times."""

import json
import sys
import time

from gensim.models import Word2Vec


def main() -> None:
    corpus, output, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    options = {}
    if "loss" in settings:  # else gensim's own defaults
        hierarchical = settings["loss"] == "hs"
        options = {
            "sg": settings["architecture"] == "skipgram",
            "hs": hierarchical,
            "negative": 0 if hierarchical else settings["negative"],
            "vector_size": settings["dim"],
            "alpha": settings["lr"],
            "workers": settings["threads"],
            **{name: settings[name] for name in ("window", "sample", "min_count", "epochs")},
        }
    model = Word2Vec(**options)
    model.build_vocab(corpus_file=corpus)
    began = time.perf_counter()
    model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=model.epochs)
    seconds = time.perf_counter() - began
    model.wv.save_word2vec_format(output, binary=True)
    print(json.dumps({"words": model.corpus_total_words * model.epochs, "train_seconds": seconds}))


if __name__ == "__main__":
    main()
