package router

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"warmpath/guards/admission"
	"warmpath/guards/quota"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// secondLook is the pause before a request is refused for its tenant's limits. A client that has read
// [DONE] or hung up can send its next request before the last has ended here. It also slows a client that
// tries again at once, which would otherwise cost all tenants CPU.
const secondLook = 25 * time.Millisecond

// Quotas judge a request by what its tenant uses on every balancer. *peers.Node describes the method.
type Quotas interface {
	Admit(account *quota.Account, demand quota.Demand, pass *quota.Pass) quota.Verdict
}

// An Admission is a request's standing under its tenant's limits. It outlives the Plan, and the caller must
// Settle it whatever becomes of the request. The zero value is ready for use.
type Admission struct {
	pass quota.Pass
	// limits is nil until the request has been judged.
	limits  *quota.Limits
	verdict quota.Verdict
}

// Settle gives up the request's place, and charges the tokens that it used. Only the first call counts. It
// should come before the response's last bytes, so that the client's next request finds the place free.
func (a *Admission) Settle(tokens int) { a.pass.Settle(tokens) }

// Refused is the limit that kept the request out, if one did.
func (a *Admission) Refused() quota.Limit { return a.verdict.Refused }

// AppendFields appends OpenAI's x-ratelimit header lines, for each limit per minute that the tenant has.
func (a *Admission) AppendFields(fields []byte) []byte {
	if a.limits == nil {
		return fields
	}
	fields = appendRateLimit(fields, "requests", a.limits.RequestsPerMinute, a.verdict.Used.Requests)
	fields = appendRateLimit(fields, "tokens", a.limits.TokensPerMinute, a.verdict.Used.Tokens)
	if a.verdict.Refused == quota.PromptTooLarge {
		// OpenAI's and Anthropic's SDKs obey this.
		fields = http1.AppendField(fields, "X-Should-Retry", "false")
	}
	return fields
}

func appendRateLimit(fields []byte, unit string, perMinute int, used float64) []byte {
	if perMinute == 0 {
		return fields
	}
	begin := func(fields []byte, name string) []byte {
		return append(append(append(fields, name...), unit...), ": "...)
	}
	left, reset := quota.Remaining(used, perMinute)
	fields = strconv.AppendInt(begin(fields, "X-Ratelimit-Limit-"), int64(perMinute), 10)
	fields = strconv.AppendInt(begin(fields, "\r\nX-Ratelimit-Remaining-"), int64(left), 10)
	fields = append(begin(fields, "\r\nX-Ratelimit-Reset-"), (reset + time.Millisecond - 1).Truncate(time.Millisecond).String()...)
	return append(fields, "\r\n"...)
}

// OwnsField reports whether a field of an engine's response gives way to those of AppendFields.
func (a *Admission) OwnsField(f http1.Field) bool {
	return a.limits != nil && a.limits.RequestsPerMinute+a.limits.TokensPerMinute > 0 && http1.HasPrefixFold(f.Name, "x-ratelimit-")
}

func runsModel(route *openai.Route) bool { return !route.Is(openai.Cheap | openai.Media) }

// checkLimits refuses a request of a tenant that has nothing left, before its body is decoded and tokenized.
func (p *Plan) checkLimits(ctx context.Context) *openai.Error {
	t := p.request.Access.tenant
	if t == nil || !t.account.Limited() {
		return nil
	}
	var least quota.Demand
	if runsModel(p.Route) {
		least.PromptTokens = 1
	}
	return p.judge(ctx, func() quota.Verdict { return t.account.Check(least) })
}

// admit charges a planned request to its tenant.
func (p *Plan) admit(ctx context.Context) *openai.Error {
	t, r := p.request.Access.tenant, p.router
	if t == nil {
		return nil
	}
	demand := quota.Demand{Low: p.ask.Priority < admission.Normal}
	if runsModel(p.Route) {
		demand.PromptTokens, demand.MaxOutputTokens, demand.Generates = p.PromptTokens, p.decoded.MaxOutputTokens, p.Route.Is(openai.Generates)
	}
	return p.judge(ctx, func() quota.Verdict {
		if r.opts.Quotas != nil && t.account.Limited() {
			return r.opts.Quotas.Admit(t.account, demand, &p.request.Admission.pass)
		}
		return t.account.Admit(demand, r.opts.Ledger.Balancers(), &p.request.Admission.pass)
	})
}

func (p *Plan) judge(ctx context.Context, ask func() quota.Verdict) *openai.Error {
	a := p.request.Admission
	if a == nil {
		return nil
	}
	a.limits, a.verdict = p.request.Access.tenant.account.Limits(), ask()
	if a.verdict.Refused == quota.None {
		return nil
	}
	select {
	case <-ctx.Done():
	case <-time.After(secondLook):
		a.verdict = ask()
	}
	return a.refusal(p.PromptTokens)
}

// refusal is nil for a request that was admitted.
func (a *Admission) refusal(promptTokens int) *openai.Error {
	err := &openai.Error{
		Status: http.StatusTooManyRequests, Code: "rate_limit_exceeded", RetryAfterSeconds: int((a.verdict.RetryAfter + time.Second - 1) / time.Second),
	}
	const reached = "this key's tenant has reached its limit of %d %s; try again in %d s"
	switch l := a.limits; a.verdict.Refused {
	case quota.None:
		return nil
	case quota.OpenRequests:
		err.Message = fmt.Sprintf("this key's tenant has as many requests open as its limit of %d allows; try again when one has ended", l.OpenRequests)
	case quota.RequestsPerMinute:
		err.Message = fmt.Sprintf(reached, l.RequestsPerMinute, "requests a minute", err.RetryAfterSeconds)
	case quota.TokensPerMinute:
		err.Message = fmt.Sprintf(reached, l.TokensPerMinute, "tokens a minute", err.RetryAfterSeconds)
	default:
		err.Message = fmt.Sprintf("the prompt has about %d tokens, and this key's tenant is limited to %d a minute; shorten it", promptTokens, l.TokensPerMinute)
	}
	return err
}
