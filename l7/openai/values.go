package openai

// Members calls visit with each member of a JSON object, in order, and reports whether that is all that
// object holds. The keys and values may alias it.
func Members(object []byte, visit func(key string, value []byte)) bool {
	c := cursor{data: object}
	if !c.open('{') {
		return false
	}
	for c.more('}') {
		if key, value := c.key(), c.value(); value != nil {
			visit(key, value)
		}
	}
	return c.ended()
}

// Items is Members for an array.
func Items(array []byte, visit func(value []byte)) bool {
	c := cursor{data: array}
	if !c.open('[') {
		return false
	}
	for c.more(']') {
		if value := c.value(); value != nil {
			visit(value)
		}
	}
	return c.ended()
}

func (c *cursor) ended() bool {
	c.peek()
	return c.cause == "" && c.pos == len(c.data)
}

// Text returns the content of a value that is a JSON string. It may alias the value.
func Text(value []byte) (string, bool) { return text(value) }

// Count reads a value that is a number and not negative.
func Count(value []byte) (int, bool) { return count(value) }
