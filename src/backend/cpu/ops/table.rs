//! The macro that makes one type of all the operators.

/// Defines `Op`, an enum with a variant for each row. It can be serialised, it dereferences to the `Operator` that it
/// holds, and its `Pattern` is the first of the rows' patterns that matches.
macro_rules! operators {
    ($($variant:ident($operator:ty),)+) => {
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        pub enum Op {
            $($variant(Box<$operator>),)+
        }

        // The block keeps these imports out of the module that holds the table.
        const _: () = {
            use tract_onnx::pb::NodeProto;
            use $crate::backend::cpu::operand::Order;
            use $crate::backend::cpu::operator::interface::{Operator, Pattern};
            use $crate::backend::cpu::operator::matcher::{Match, Matcher};

            impl std::ops::Deref for Op {
                type Target = dyn Operator;

                fn deref(&self) -> &Self::Target {
                    match self {
                        $(Self::$variant(op) => &**op,)+
                    }
                }
            }

            impl std::ops::DerefMut for Op {
                fn deref_mut(&mut self) -> &mut Self::Target {
                    match self {
                        $(Self::$variant(op) => &mut **op,)+
                    }
                }
            }

            $(impl From<$operator> for Op {
                fn from(op: $operator) -> Self {
                    Self::$variant(Box::new(op))
                }
            })+

            impl Pattern for Op {
                fn match_node(matcher: &mut Matcher, node: &NodeProto) -> Option<Match<Self>> {
                    None$(.or_else(|| Some(<$operator>::match_node(matcher, node)?.map(Self::from))))+
                }

                fn value_order(matcher: &Matcher, node: &NodeProto, value: &str) -> Option<Order> {
                    None$(.or_else(|| <$operator>::value_order(matcher, node, value)))+
                }

                fn match_value(matcher: &mut Matcher, node: &NodeProto, value: &str) -> Option<Match<Self>> {
                    None$(.or_else(|| Some(<$operator>::match_value(matcher, node, value)?.map(Self::from))))+
                }
            }
        };
    };
}
pub(super) use operators;
