//! The table of samplers: each one's variant, description, name and method.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::method::Method;
use super::methods;
use crate::error::Message;
use crate::process::Spacing;

/// Derives [`Sampler`] from rows of `Variant = "name" => method`. The name serves for display, parsing and storage.
macro_rules! samplers {
    ($($(#[$($attribute:tt)+])+ $variant:ident = $name:tt => $method:expr,)+) => {
        /// A way to get from noise to an image.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(Serialize, Deserialize, Display, EnumMessage, IntoStaticStr, VariantArray)]
        #[non_exhaustive]
        pub enum Sampler {
            $(
                $(#[$($attribute)+])+
                #[serde(rename = $name)]
                #[strum(serialize = $name)]
                $variant,
            )+
        }

        impl Sampler {
            /// `None` for a sampler that is not a stock one.
            pub(super) fn method(self) -> Option<&'static Method> {
                match self {
                    $(Self::$variant => $method,)+
                }
            }
        }
    };
}

samplers! {
    /// The fitted solver where there is one, or else the best stock sampler for the step count.
    #[default]
    Auto = "auto" => None,
    /// Ancestral sampling, with the checkpoint's variance.
    Ddpm = "ddpm" => Some(&methods::ddpm::METHOD),
    /// DDIM; eta from 0 to 1 adds noise.
    Ddim = "ddim" => Some(&methods::ddim::METHOD),
    /// Euler steps in sigma, as in k-diffusion and diffusers.
    Euler = "euler" => Some(&methods::euler::PLAIN),
    /// Ancestral Euler steps; eta from 0 to 1 scales their noise.
    EulerA = "euler-a" => Some(&methods::euler::ANCESTRAL),
    /// Heun's second-order steps in sigma, which take two evaluations each.
    Heun = "heun" => Some(&methods::heun::METHOD),
    /// Euler–Maruyama steps in time on the reverse SDE, with eta as its noise level.
    Sde = "sde" => Some(&methods::sde::METHOD),
    /// For a latent consistency model, or its adapter.
    Lcm = "lcm" => Some(&methods::lcm::METHOD),
    /// For a model made by trajectory consistency distillation; eta from 0 to 1 adds noise.
    Tcd = "tcd" => Some(&methods::tcd::METHOD),
    /// Single-step DPM-Solver of order 2.
    DpmSolver2 = "dpm-solver-2" => Some(&methods::dpm_solver::ORDER_2),
    /// Single-step DPM-Solver of order 3.
    DpmSolver3 = "dpm-solver-3" => Some(&methods::dpm_solver::ORDER_3),
    /// Multistep DPM-Solver++ of order 2.
    DpmMultistep2 = "dpm++2m" => Some(&methods::dpm_multistep::ORDER_2),
    /// Multistep DPM-Solver++ of order 2 on the reverse SDE, which adds noise at each step.
    DpmMultistep2Sde = "dpm++2m-sde" => Some(&methods::dpm_multistep::SDE),
    /// Multistep DPM-Solver++ of order 3.
    DpmMultistep3 = "dpm++3m" => Some(&methods::dpm_multistep::ORDER_3),
    /// UniPC of order 2.
    Unipc = "unipc" => Some(&methods::unipc::METHOD),
    /// DEIS with a polynomial in time.
    Deis = "deis" => Some(&methods::deis::IN_TIME),
    /// DEIS with a polynomial in the noise-to-signal ratio.
    DeisRhoAb = "deis-rho-ab" => Some(&methods::deis::IN_RHO),
    /// DEIS with third-order Runge–Kutta steps.
    DeisRhoRk = "deis-rho-rk" => Some(&methods::deis::RUNGE_KUTTA),
    /// Improved PNDM.
    Ipndm = "ipndm" => Some(&methods::ipndm::METHOD),
    /// The solver that `tune` has fitted to the model.
    Fitted = "fitted" => None,
}

impl Sampler {
    /// Whether it is for models that were distilled to a few unguided steps.
    pub(crate) fn is_for_distilled(self) -> bool {
        self.method().is_some_and(|method| method.spacing == Spacing::Distilled)
    }

    pub(super) fn takes_eta(self) -> bool {
        self.method().is_some_and(|method| method.eta.is_some())
    }

    pub(super) fn takes_degree(self) -> bool {
        self.method().is_some_and(|method| method.degree.is_some())
    }

    pub(super) fn takes_variance(self) -> bool {
        self.method().is_some_and(|method| method.takes_variance)
    }

    /// The samplers that pass a test, as "a, b and c".
    pub(super) fn list(passes: fn(Self) -> bool) -> Message {
        let names: Vec<&str> = Self::VARIANTS.iter().filter(|&&sampler| passes(sampler)).map(Into::into).collect();
        Message::list(&names)
    }
}
