package router

import "testing"

func TestSchedulerIsToldOfMedia(t *testing.T) {
	run(t, "media", Settings{}, alike(1), func(f *fixture) {
		for part, want := range map[string]bool{`{"type":"text","text":"a"}`: false, `{"type":"image_url","image_url":{"url":"data:,a"}}`: true} {
			p, err := f.plan("/v1/chat/completions", `{"model":"m","messages":[{"role":"user","content":[`+part+`]}]}`)
			if err != nil || p.ask.HasMedia != want {
				t.Errorf("%s: HasMedia is not %v, error %v", part, want, err)
			}
		}
	})
}
