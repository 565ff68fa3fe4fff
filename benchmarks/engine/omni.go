package engine

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// FailingVideo is a prompt whose job fails. As in vllm-omni, every poll then has the failure's status, here 503.
const FailingVideo = "fail"

const maxVideos = 4096

// Medium is the image, sound or video that every engine makes of a prompt.
func Medium(prompt string) string { return "\x00\xff" + Reply(prompt, 64) }

// videoStore holds the jobs, oldest first, which only the engine that made them has.
type videoStore struct {
	mu   sync.Mutex
	jobs []videoJob
}

type videoJob struct {
	Model   string `json:"model"`
	Prompt  string `json:"prompt"`
	ID      string `json:"id"`
	Object  string `json:"object"`
	Status  string `json:"status"`
	Created int64  `json:"created_at"`
}

func (e *Engine) omniRoutes() []route {
	if !e.opts.Omni {
		return nil
	}
	return slices.Concat(
		withJSON(func(c *call) error { return c.image(c.text("prompt")) }, "/v1/images/generations"),
		withForm((*call).image, "/v1/images/edits"),
		withJSON((*call).sound, "/v1/audio/speech", "/v1/audio/generate"),
		routes(http.MethodGet, (*call).voices, "/v1/audio/voices"),
		withForm((*call).createVideo, "/v1/videos"),
		withForm((*call).video, "/v1/videos/sync"),
		routes(http.MethodGet, (*call).listVideos, "/v1/videos"),
		withJob(http.MethodGet, (*call).pollVideo, "/v1/videos/{video_id}"),
		withJob(http.MethodDelete, (*call).deleteVideo, "/v1/videos/{video_id}"),
		withJob(http.MethodGet, func(c *call, job videoJob) error { return c.video(job.Prompt) }, "/v1/videos/{video_id}/content"),
		routes(http.MethodPost, (*call).ok, "/v1/omni/sleep", "/v1/omni/wakeup"))
}

// withForm makes a route that takes a form of either encoding, with a prompt for a served model.
func withForm(serve func(c *call, prompt string) error, path string) []route {
	return routes(http.MethodPost, func(c *call) error {
		prompt := c.r.PostFormValue("prompt")
		if prompt == "" {
			return refuse(http.StatusBadRequest, "The form has no prompt.")
		}
		if c.selectModel(c.r.PostFormValue("model")) != nil {
			return refuse(http.StatusBadRequest, "Another model runs here.")
		}
		return serve(c, prompt)
	}, path)
}

func withJob(method string, serve func(*call, videoJob) error, path string) []route {
	return routes(method, func(c *call) error {
		for _, job := range c.process.videos.all() {
			if job.ID == c.r.PathValue("video_id") {
				return serve(c, job)
			}
		}
		return refuse(http.StatusNotFound, "There is no such video.")
	}, path)
}

func (s *videoStore) all() []videoJob {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]videoJob{}, s.jobs...)
}

func (c *call) image(prompt string) error {
	c.json(http.StatusOK, object{"created": time.Now().Unix(), "data": []object{{"b64_json": base64.StdEncoding.EncodeToString([]byte(Medium(prompt)))}}})
	return nil
}

func (c *call) sound() error {
	c.reply(http.StatusOK, "audio/wav", []byte(Medium(c.text("input"))))
	return nil
}

func (c *call) voices() error {
	c.json(http.StatusOK, object{"voices": []string{"default"}, "uploaded_voices": []any{}})
	return nil
}

func (c *call) video(prompt string) error {
	c.reply(http.StatusOK, "video/mp4", []byte(Medium(prompt)))
	return nil
}

func (c *call) createVideo(prompt string) error {
	job := videoJob{c.model, prompt, "video_gen_" + strings.ToLower(rand.Text()), "video", "queued", time.Now().Unix()}
	s := &c.process.videos
	s.mu.Lock()
	s.jobs = append(s.jobs[max(0, len(s.jobs)+1-maxVideos):], job)
	s.mu.Unlock()
	c.json(http.StatusOK, job)
	return nil
}

func (c *call) pollVideo(job videoJob) error {
	status := http.StatusOK
	job.Status = "completed"
	if job.Prompt == FailingVideo {
		status, job.Status = http.StatusServiceUnavailable, "failed"
	}
	c.json(status, job)
	return nil
}

func (c *call) deleteVideo(job videoJob) error {
	s := &c.process.videos
	s.mu.Lock()
	s.jobs = slices.DeleteFunc(s.jobs, func(other videoJob) bool { return other.ID == job.ID })
	s.mu.Unlock()
	c.json(http.StatusOK, object{"id": job.ID, "deleted": true, "object": "video.deleted"})
	return nil
}

func (c *call) listVideos() error {
	jobs, query := c.process.videos.all(), c.r.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), "100"))
	if err != nil || limit < 0 || limit > 100 {
		return refuse(http.StatusBadRequest, "limit must be from 0 to 100.")
	}
	if query.Get("order") != "asc" {
		slices.Reverse(jobs)
	}
	jobs = jobs[slices.IndexFunc(jobs, func(job videoJob) bool { return job.ID == query.Get("after") })+1:]
	c.json(http.StatusOK, object{"object": "list", "data": jobs[:min(limit, len(jobs))], "has_more": len(jobs) > limit})
	return nil
}
