package compare

import (
	"bytes"
	"fmt"
	"html"
)

// Geometry of the plot, in pixels.
const (
	panelWidth = 480
	labelWidth = 125
	barWidth   = 290
	rowHeight  = 20
	margin     = 20
)

type panel struct {
	title string
	peers []string
	bars  []Spread
}

func (c *CaseResult) panel(key, what string) panel {
	p := panel{title: c.Name + ": " + what}
	for _, result := range c.Results {
		if spread, has := result.Summary[key]; has {
			p.peers, p.bars = append(p.peers, result.Peer), append(p.bars, spread)
		}
	}
	return p
}

// Plot draws, as SVG, two figures of each case that has more than one peer.
func (r *Report) Plot() []byte {
	var body bytes.Buffer
	y := 3 * margin
	for _, c := range r.Cases {
		row := []panel{c.panel(processCPU, "process CPU per "+c.Unit+", µs"), c.panel(systemCPU, "added whole-system CPU per "+c.Unit+", µs")}
		if c.Streams >= 5000 {
			row[1] = c.panel(perStream, "resident memory per stream, KB")
		}
		if len(row[0].bars) < 2 {
			continue
		}
		for i, p := range row {
			p.draw(&body, margin+i*panelWidth, y)
		}
		y += (len(row[0].bars) + 2) * rowHeight
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %[1]d %[2]d" width="%[1]d" height="%[2]d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="%[3]d" y="26" fill="#555">Shorter is better. Bars are the median of %[4]d rounds, and lines their range; a broken bar is off the scale. %[5]s</text>
%[6]s</svg>
`, 2*panelWidth+2*margin, y, margin, r.Rounds, html.EscapeString(r.Machine), &body)
}

// scale returns the value of a full bar. One far beyond the rest is drawn broken, so that they can be told apart.
func (p panel) scale() float64 {
	first, second := 1e-9, 0.0
	for _, bar := range p.bars {
		first, second = max(first, bar.Max), max(second, min(first, bar.Max))
	}
	if len(p.bars) > 2 && first > 3*second {
		return 1.3 * second
	}
	return first
}

func (p panel) draw(w *bytes.Buffer, x, y int) {
	fmt.Fprintf(w, "<text x=\"%d\" y=\"%d\" font-weight=\"bold\">%s</text>\n", x, y, html.EscapeString(p.title))
	longest := p.scale()
	left := float64(x + labelWidth)
	length := func(value float64) float64 { return min(max(value, 0), longest) / longest * barWidth }
	for i, bar := range p.bars {
		middle, colour := y+(i+1)*rowHeight-4, "#a9b1bb"
		if isOurs(p.peers[i]) {
			colour = "#e8772e"
		}
		fmt.Fprintf(w, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-8, middle+4, p.peers[i])
		fmt.Fprintf(w, `<rect x="%.0f" y="%d" width="%.1f" height="14" fill="%s"/>`, left, middle-7, length(bar.Median), colour)
		if bar.Median > longest {
			fmt.Fprintf(w, `<path d="M%.0f %dl-6 18" stroke="#fff" stroke-width="5"/>`, left+barWidth-20, middle-9)
		}
		fmt.Fprintf(w, `<path d="M%.1f %dv6m0-3H%.1fm0-3v6" stroke="#222" fill="none"/>`, left+length(bar.Min), middle-3, left+length(bar.Max))
		fmt.Fprintf(w, "<text x=\"%.1f\" y=\"%d\">%s</text>\n", left+length(bar.Max)+6, middle+4, brief(bar.Median))
	}
}
