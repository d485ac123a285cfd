"""python wordcount.py

curl localhost:8000/ --data-binary @README.md
rollcluster send wordcount.count '"some text"'
"""

from collections import Counter

from flask import Flask, request

import rollcluster


@rollcluster.task(retry=True)
def count(text):
    return Counter(text.lower().split())


def create_app():
    app = Flask(__name__)

    @app.post("/")
    def commonest_words():
        paragraphs = request.get_data(as_text=True).split("\n\n")
        total = Counter()
        for counts in rollcluster.map("wordcount.count", paragraphs, timeout=10):
            total.update(counts)
        return total.most_common(10)

    return app


if __name__ == "__main__":
    rollcluster.start(create_app, services={"wordcount": {"module": __name__, "workers": 2}})
