//go:build real

package oracle

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/tokenpool"
)

var agentCount = flag.Int("agent-conversations", 20, "Messages and Responses requests for each template")

// referenceTemplate shows all that it is given, so that no difference in a conversion can hide. It
// also takes the paths for a template that expands tool references.
const referenceTemplate = `{{ tools | tojson }} {{ reasoning_effort }} {{ enable_thinking }} {{ add_generation_prompt }}
{% for message in messages %}{{ message.role }} {{ message.name }} {{ message.reasoning }} {{ message.tool_call_id }}
{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
[{{ part.name if part.type == 'tool_reference' else part.text }}]{% endfor %}{% endif %}{% endfor %}`

// TestMessagesAndResponses gives each template conversations of its own.
func TestMessagesAndResponses(t *testing.T) {
	t.Parallel()
	paths, err := filepath.Glob(filepath.Join(env(t, "WARMPATH_CORPUS"), "templates", "*.jinja"))
	check(t, err)
	engine, folder := startScript(t, "apis.py"), demoFolder(t)
	for _, api := range []struct {
		name    string
		kind    tokenpool.Kind
		request func(generator) string
	}{
		{"messages", tokenpool.Messages, generator.messagesRequest},
		{"responses", tokenpool.Responses, generator.responsesRequest},
	} {
		engine.api, engine.kind = api.name, api.kind
		var total score
		compared := 0
		compare := func(name, template string, count int) {
			compared++
			s := engine.compare(t, folder, template, agentRequests(*seed<<16+uint64(compared), count, api.request))
			// Some public templates refuse most conversations, for their tools or their system messages.
			tooFew := s.identical <= s.refused
			if strings.HasSuffix(name, ".jinja") {
				tooFew = s.identical == 0 && mustMatch.MatchString(name)
			}
			if s.different > 0 || tooFew {
				t.Errorf("%s, %s: %+v", api.name, name, s)
			}
			total.identical += s.identical
			total.different += s.different
			total.refused += s.refused
			total.renderedAnyway += s.renderedAnyway
		}
		compare("the reference template", referenceTemplate, 10**agentCount)
		compare("the folder's template", "", *agentCount)
		for _, path := range paths {
			template, err := os.ReadFile(path)
			check(t, err)
			// vLLM renders gpt-oss without its template.
			if !strings.Contains(path, "gpt-oss") {
				compare(filepath.Base(path), string(template), *agentCount)
			}
		}
		t.Logf("%s, %d templates: %+v", api.name, compared, total)
		if total.identical < 2*total.refused {
			t.Errorf("%s: too few requests were compared", api.name)
		}
	}
}
