package replay

import (
	"testing"
)

func TestAblationShowsWhatATermIsWorth(t *testing.T) {
	hot := Scenario{Name: "hot", Trace: mustLoad(t, "synthetic:hot").Head(300), Run: Run{Fleet: Fleet{Chunked: true}}, Paces: 3}
	ablations, err := Ablate(t.Context(), []Scenario{hot}, []string{"SharedPrefixWeight", "AdapterTokens"})
	if err != nil || ablations[0].Ratios["hot"] == (Score{1, 1}) || ablations[1].Ratios["hot"] != (Score{1, 1}) {
		t.Errorf("%v: %+v", err, ablations)
	}
	if _, err := Ablate(t.Context(), nil, []string{"Luck"}); err == nil {
		t.Error("an unknown term was turned off")
	}
}
