from data.trees import picture

from apl_gym.backbones.loading import load_backbone
from apl_perf.speed import embedding


def test_the_benchmark_gives_both_sides_the_same_number_of_vectors(tmp_path, tiny_clip, monkeypatch):
    (tiles := tmp_path / "eurosat/2750/Forest").mkdir(parents=True)
    for number in range(200):
        picture(number, (64, 64)).save(tiles / f"{number}.jpg")
    backbone, counts = load_backbone(tiny_clip), []
    encode = backbone.encode_images

    def counted(batch):
        counts[-1] += len(batch)
        return encode(batch)

    def a_second_a_vector(work, **_):
        counts.append(0)
        work()
        return counts[-1]

    monkeypatch.setattr(backbone, "encode_images", counted)
    monkeypatch.setattr(embedding, "best_time", a_second_a_vector)
    monkeypatch.setattr(embedding, "random_clip", lambda _: tiny_clip)
    assert [row.figure for row in embedding.embedding(tmp_path)] == [100, 100]
    assert len(set(counts[1:])) == 1
